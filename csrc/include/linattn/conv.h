// The short convolution. These calls are those of the Python package, and go through the same
// operators, autograd included. docs/convolution.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <tuple>

#include "linattn/export.h"
#include "linattn/serving.h"

namespace linattn {

// New options are only ever added at the end. An undefined tensor means none, here and below.
struct ConvOptions {
  std::optional<std::string> activation = std::nullopt;  // or "silu"
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};  // only for the step
  Serving serving = {};
};

// x and the output are [B, T, C], weight is [C, W] and bias is [C].
LINATTN_API at::Tensor causal_conv1d(const at::Tensor& x, const at::Tensor& weight,
                                     const at::Tensor& bias = {}, const ConvOptions& options = {});

// Continues from `state`, the last inputs as [N, C, W - 1], which it leaves alone. Returns the
// output and the new state.
LINATTN_API std::tuple<at::Tensor, at::Tensor> causal_conv1d_with_state(
    const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {},
    const at::Tensor& state = {}, const ConvOptions& options = {});

// Any number of tokens. Updates `state` in place, and is not differentiable.
LINATTN_API at::Tensor causal_conv1d_step(const at::Tensor& x, const at::Tensor& weight,
                                          const at::Tensor& bias, const at::Tensor& state,
                                          const ConvOptions& options = {});

}  // namespace linattn
