// The diagonal scans. These calls are those of linattn.models in Python, and go through the same
// operators, autograd included. docs/scans.md describes the arguments.
//
// A call with a state continues from it, leaves it alone, and returns the output and the new state.
// A step takes any number of tokens, updates the state in place, and is not differentiable.
#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <tuple>
#include <utility>

#include "linattn/export.h"
#include "linattn/serving.h"

namespace linattn {

// New options are only ever added at the end. An undefined tensor means none, here and below.
struct ScanOptions {
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};  // only for a step
  Serving serving = {};
};

struct SelectiveScanOptions {
  at::Tensor D = {};
  at::Tensor z = {};
  at::Tensor dt_bias = {};
  bool dt_softplus = false;
  std::pair<double, double> dt_limit = {0, std::numeric_limits<double>::infinity()};
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};
  Serving serving = {};
};

// Mamba-1. x and dt are [B, T, C], A is [C, S], B and C are [B, T, groups, S], and a state is
// [N, C, S].
LINATTN_API at::Tensor selective_scan(const at::Tensor& x, const at::Tensor& dt,
                                      const at::Tensor& A, const at::Tensor& B, const at::Tensor& C,
                                      const SelectiveScanOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> selective_scan_with_state(
    const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A, const at::Tensor& B,
    const at::Tensor& C, const at::Tensor& state = {}, const SelectiveScanOptions& options = {});
LINATTN_API at::Tensor selective_scan_step(const at::Tensor& x, const at::Tensor& dt,
                                           const at::Tensor& A, const at::Tensor& B,
                                           const at::Tensor& C, const at::Tensor& state,
                                           const SelectiveScanOptions& options = {});

// HGRN and RG-LRU. x and g are [B, T, C], and a state is [N, C].
LINATTN_API at::Tensor gated_scan(const at::Tensor& x, const at::Tensor& g,
                                  const ScanOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> gated_scan_with_state(
    const at::Tensor& x, const at::Tensor& g, const at::Tensor& state = {},
    const ScanOptions& options = {});
LINATTN_API at::Tensor gated_scan_step(const at::Tensor& x, const at::Tensor& g,
                                       const at::Tensor& state, const ScanOptions& options = {});

// k and v are [B, T, C], w and u are [C], and a state is [N, 3, C].
LINATTN_API at::Tensor rwkv4(const at::Tensor& k, const at::Tensor& v, const at::Tensor& w,
                             const at::Tensor& u, const ScanOptions& options = {});
LINATTN_API std::tuple<at::Tensor, at::Tensor> rwkv4_with_state(
    const at::Tensor& k, const at::Tensor& v, const at::Tensor& w, const at::Tensor& u,
    const at::Tensor& state = {}, const ScanOptions& options = {});
LINATTN_API at::Tensor rwkv4_step(const at::Tensor& k, const at::Tensor& v, const at::Tensor& w,
                                  const at::Tensor& u, const at::Tensor& state,
                                  const ScanOptions& options = {});

}  // namespace linattn
