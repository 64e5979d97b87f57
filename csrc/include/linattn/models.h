// RetNet, GLA, Gated DeltaNet, KDA and RWKV-6, as linattn.models has them; see docs/gates.md.
//
// q is [B, T, Hq, K], k is [B, T, Hk, K] and v is [B, T, H, V], all in one dtype. The output is
// [B, T, max(Hq, H), V], and a state is [N, H, K, V]. Each recurrence has a plain call, one that
// continues from `state` and returns the new one too, and a step that updates it in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "linattn/export.h"
#include "linattn/serving.h"

namespace linattn {

// New options are only ever added at the end. An undefined tensor means none.
struct RetentionOptions {
  at::Tensor gamma = {};                       // [H]; by default 1 - 2^(-5 - h) for head h
  std::optional<double> scale = std::nullopt;  // by default 1 / sqrt(K)
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};  // only for the step
  Serving serving = {};
};

LINATTN_API at::Tensor retention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                 const RetentionOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> retention_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& state = {},
    const RetentionOptions& options = {});
LINATTN_API at::Tensor retention_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                      const at::Tensor& state,
                                      const RetentionOptions& options = {});

struct GlaOptions {
  std::optional<double> scale = std::nullopt;
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};
  Serving serving = {};
};

// The log decay g is [B, T, H, K].
LINATTN_API at::Tensor gla(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const at::Tensor& g, const GlaOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> gla_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
    const at::Tensor& state = {}, const GlaOptions& options = {});
LINATTN_API at::Tensor gla_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                const at::Tensor& g, const at::Tensor& state,
                                const GlaOptions& options = {});

struct DeltaOptions {
  std::optional<double> scale = std::nullopt;
  bool use_qk_l2norm_in_kernel = false;
  bool use_gate_in_kernel = false;
  at::Tensor A_log = {};    // [H]
  at::Tensor dt_bias = {};  // [H], or for KDA [H * K]
  std::optional<double> lower_bound = std::nullopt;
  bool use_beta_sigmoid_in_kernel = false;
  bool allow_neg_eigval = false;
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};
  Serving serving = {};
};

// The log decay g and beta are [B, T, H]. An undefined g is no decay, and an undefined beta is 1.
LINATTN_API at::Tensor gated_delta_rule(const at::Tensor& q, const at::Tensor& k,
                                        const at::Tensor& v, const at::Tensor& g,
                                        const at::Tensor& beta, const DeltaOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> gated_delta_rule_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
    const at::Tensor& beta, const at::Tensor& state = {}, const DeltaOptions& options = {});
LINATTN_API at::Tensor gated_delta_rule_step(const at::Tensor& q, const at::Tensor& k,
                                             const at::Tensor& v, const at::Tensor& g,
                                             const at::Tensor& beta, const at::Tensor& state,
                                             const DeltaOptions& options = {});

// The same with a log decay per channel, [B, T, H, K].
LINATTN_API at::Tensor kda(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const at::Tensor& g, const at::Tensor& beta,
                           const DeltaOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> kda_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
    const at::Tensor& beta, const at::Tensor& state = {}, const DeltaOptions& options = {});
LINATTN_API at::Tensor kda_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                const at::Tensor& g, const at::Tensor& beta,
                                const at::Tensor& state, const DeltaOptions& options = {});

struct Rwkv6Options {
  double scale = 1;
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};
  Serving serving = {};
};

// r is the query, and the log decay w is [B, T, H, K]. The bonus u is [Hq, K]. Each of Hq, Hk and H
// is the output's heads, or 1.
LINATTN_API at::Tensor rwkv6(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v,
                             const at::Tensor& w, const at::Tensor& u,
                             const Rwkv6Options& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> rwkv6_with_state(
    const at::Tensor& r, const at::Tensor& k, const at::Tensor& v, const at::Tensor& w,
    const at::Tensor& u, const at::Tensor& state = {}, const Rwkv6Options& options = {});
LINATTN_API at::Tensor rwkv6_step(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v,
                                  const at::Tensor& w, const at::Tensor& u, const at::Tensor& state,
                                  const Rwkv6Options& options = {});

}  // namespace linattn
