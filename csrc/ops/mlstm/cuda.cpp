#include "cuda/mlstm/backend.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"

namespace linattn::ops::mlstm {

void run_gates(Call& call, const Cuda& device) {
  cuda::mlstm::run(gates_problem(call), device.stream);
}

void run_output(Call& call, const Cuda& device) {
  with_output_problem(
      call, [&](const OutputProblem& problem) { cuda::mlstm::run(problem, device.stream); });
}

}  // namespace linattn::ops::mlstm
