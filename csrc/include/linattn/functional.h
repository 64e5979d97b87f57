// Linear attention's three calls, and those of RWKV-7 and Mamba-2. They are those of the Python
// package, and go through the same operators, autograd included. docs/interface.md and
// docs/gates.md describe the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "linattn/export.h"
#include "linattn/serving.h"

namespace linattn {

// New options are only ever added at the end.
struct Options {
  bool is_causal = false;           // of linear_attention; the calls with a state are always causal
  std::string feature_map = "elu";  // or "relu", "identity", "l2norm"
  bool normalize = true;
  double eps = 1e-6;
  std::optional<double> scale = std::nullopt;
  at::Tensor key_padding_mask = {};  // an undefined tensor means none
  at::Tensor cu_seqlens = {};
  at::Tensor log_decay = {};
  at::Tensor beta = {};
  at::Tensor slots = {};  // of decode_step
  Serving serving = {};
};

// kv is [N, H, K, V]. z is [N, H, K], or [N, H, 0] when not normalising.
struct State {
  at::Tensor kv;
  at::Tensor z;
};

// query is [B, Hq, Tq, K], key is [B, Hk, T, K] and value is [B, H, T, V].
// The output is [B, max(Hq, H), Tq, V].
LINATTN_API at::Tensor linear_attention(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value, const Options& options = {});

// Continues from `state`, which it leaves alone, and returns the output and the new state.
LINATTN_API std::tuple<at::Tensor, State> linear_attention_with_state(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const std::optional<State>& state = std::nullopt, const Options& options = {});

// Any number of tokens. Updates the tensors of `state` in place, and is not differentiable.
LINATTN_API at::Tensor decode_step(const at::Tensor& query, const at::Tensor& key,
                                   const at::Tensor& value, State& state,
                                   const Options& options = {});

struct Rwkv7Options {
  double scale = 1;
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};  // only for the step
  Serving serving = {};
};

// r, k, w, a and b are [B, T, H, K], and v and the output are [B, T, H, V].
// A state is [N, H, K, V].
LINATTN_API at::Tensor rwkv7(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v,
                             const at::Tensor& w, const at::Tensor& a, const at::Tensor& b,
                             const Rwkv7Options& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> rwkv7_with_state(
    const at::Tensor& r, const at::Tensor& k, const at::Tensor& v, const at::Tensor& w,
    const at::Tensor& a, const at::Tensor& b, const at::Tensor& state = {},
    const Rwkv7Options& options = {});
LINATTN_API at::Tensor rwkv7_step(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v,
                                  const at::Tensor& w, const at::Tensor& a, const at::Tensor& b,
                                  const at::Tensor& state, const Rwkv7Options& options = {});

struct SsdOptions {
  at::Tensor D = {};
  at::Tensor z = {};
  at::Tensor dt_bias = {};
  bool dt_softplus = false;
  std::pair<double, double> dt_limit = {0, std::numeric_limits<double>::infinity()};
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};  // only for the step
  bool A_is_log = false;  // A holds log(-A), as a layer stores it
  Serving serving = {};
};

// x, z and the output are [batch, T, H, V], and B and C are [batch, T, groups, K], all in one
// dtype. dt is [batch, T, H], A and dt_bias are [H], and D is [H] or [H, V]. A state is [N, H, V,
// K].
LINATTN_API at::Tensor ssd(const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A,
                           const at::Tensor& B, const at::Tensor& C,
                           const SsdOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> ssd_with_state(
    const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A, const at::Tensor& B,
    const at::Tensor& C, const at::Tensor& state = {}, const SsdOptions& options = {});
LINATTN_API at::Tensor ssd_step(const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A,
                                const at::Tensor& B, const at::Tensor& C, const at::Tensor& state,
                                const SsdOptions& options = {});

}  // namespace linattn
