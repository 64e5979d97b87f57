#include "cuda/mlstm/backend.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"

namespace linattn::ops::mlstm {

void run_gates(Call& call, const Cuda& device) {
  cuda::mlstm::run(gates_problem(call), device.stream);
}

void run_divisor(Call& call, const Cuda& device) {
  cuda::mlstm::run(divisor_problem(call), device.stream);
}

}  // namespace linattn::ops::mlstm
