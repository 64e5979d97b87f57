// One call of a diagonal scan. docs/scans.md describes the arguments, and scan/problem.h says which
// member holds which.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "ops/serving.h"
#include "scan/problem.h"

namespace linattn::ops::scan {

using linattn::scan::Kind;

// Tensors that the call does not have are undefined.
struct ScanCall final : RecurrentCall {
  explicit ScanCall(Kind recurrence) : kind(recurrence) {}

  Kind kind;
  at::Tensor x, gate, z, B, C, rate, bias, skip, state;
  bool dt_softplus = false;
  double dt_min = 0;
  std::optional<double> dt_max;
  at::Tensor key_padding_mask;

  at::Tensor out, final_state;

  at::Tensor grad_out, grad_final_state;
  at::Tensor grad_x, grad_gate, grad_z, grad_B, grad_C, grad_rate, grad_bias, grad_skip, grad_state;

  // What the check has established.
  at::ScalarType state_dtype = at::kFloat;
  c10::SmallVector<c10::SymInt, 3> state_shape;

  void check() override;
  void allocate_results() override;
};

}  // namespace linattn::ops::scan
