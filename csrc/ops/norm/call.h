// One call of the gated RMS norm. docs/layers.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "ops/call.h"

namespace linattn::ops::norm {

// Tensors that the call does not have are undefined.
struct NormCall final : Call {
  at::Tensor x, gate, weight;
  double eps = 0;
  std::optional<std::int64_t> group_size;
  std::string activation;
  bool gate_first = false;

  at::Tensor out;

  at::Tensor grad_out;
  at::Tensor grad_x, grad_gate, grad_weight;

  void check() override;
  void allocate_results() override;
};

}  // namespace linattn::ops::norm
