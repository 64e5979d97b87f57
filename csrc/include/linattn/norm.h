// The gated RMS norm. This call is that of the Python package, and goes through the same operator,
// autograd included. docs/layers.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "linattn/export.h"

namespace linattn {

// New options are only ever added at the end.
struct NormOptions {
  double eps = 1e-6;
  std::optional<std::int64_t> group_size = std::nullopt;  // by default all channels
  std::string activation = "silu";                        // or "sigmoid"
  bool gate_first = false;
};

// x, gate and the output are [..., C], and weight is [C]. An undefined gate or weight means none.
LINATTN_API at::Tensor gated_rms_norm(const at::Tensor& x, const at::Tensor& gate,
                                      const at::Tensor& weight, const NormOptions& options = {});

}  // namespace linattn
