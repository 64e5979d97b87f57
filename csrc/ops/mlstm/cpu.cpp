#include "cpu/mlstm/backend.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"

namespace linattn::ops::mlstm {

void run_gates(Call& call, const Cpu& device) {
  cpu::mlstm::run(gates_problem(call), device.threads);
}

void run_output(Call& call, const Cpu& device) {
  with_output_problem(
      call, [&](const OutputProblem& problem) { cpu::mlstm::run(problem, device.threads); });
}

}  // namespace linattn::ops::mlstm
