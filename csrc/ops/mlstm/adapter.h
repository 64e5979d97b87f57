// Turns a checked call into a problem, the same way for every device.
#pragma once

#include <ATen/core/Tensor.h>

#include "mlstm/problem.h"
#include "ops/call.h"

namespace linattn::ops::mlstm {

using linattn::mlstm::GatesProblem, linattn::mlstm::DivisorProblem;

GatesProblem gates_problem(const Call& call);
DivisorProblem divisor_problem(const Call& call);

// A [B, T, H] tensor like x, in its state dtype. Its tokens are adjacent, since these kernels and
// attention's go along one head.
at::Tensor empty_gates(const at::Tensor& x);

}  // namespace linattn::ops::mlstm
