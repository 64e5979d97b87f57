// The mLSTM's gates and its divisor, for the list in ops/operators.h. linattn.models.mlstm gives
// their results to weighted attention.
#pragma once

#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops::mlstm {

Operator& gates_operator();
void run_gates(Call& call, const Cpu& device);
void run_gates(Call& call, const Cuda& device);

Operator& divisor_operator();
void run_divisor(Call& call, const Cpu& device);
void run_divisor(Call& call, const Cuda& device);

}  // namespace linattn::ops::mlstm
