#include "cpu/mlstm/backend.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"

namespace linattn::ops::mlstm {

void run_gates(Call& call, const Cpu& device) {
  cpu::mlstm::run(gates_problem(call), device.threads);
}

void run_divisor(Call& call, const Cpu& device) {
  cpu::mlstm::run(divisor_problem(call), device.threads);
}

}  // namespace linattn::ops::mlstm
