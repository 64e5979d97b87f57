// One call of the short convolution. docs/convolution.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>

#include "base/dtype.h"
#include "ops/serving.h"

namespace linattn::ops::conv {

// Tensors that the call does not have are undefined.
struct ConvCall final : RecurrentCall {
  at::Tensor x, weight, bias, state;
  std::optional<std::string> activation;
  at::Tensor key_padding_mask;
  bool keeps_oldest = false;  // whether a step's state has W inputs, as other packages' states do

  at::Tensor out, final_state;

  at::Tensor grad_out, grad_final_state;
  at::Tensor grad_x, grad_weight, grad_bias, grad_state;

  // What the check has established.
  DType dtype = DType::kFloat32;
  std::array<c10::SymInt, 3> state_shape;

  void check() override;
  void allocate_results() override;
};

}  // namespace linattn::ops::conv
