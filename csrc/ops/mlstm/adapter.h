// Turns a checked call into a problem, the same way for every device.
#pragma once

#include <functional>

#include "mlstm/problem.h"
#include "ops/call.h"

namespace linattn::ops::mlstm {

using linattn::mlstm::GatesProblem, linattn::mlstm::OutputProblem;

GatesProblem gates_problem(const Call& call);

// The problem may point to copies, which live until `run` returns.
void with_output_problem(const Call& call, const std::function<void(const OutputProblem&)>& run);

}  // namespace linattn::ops::mlstm
