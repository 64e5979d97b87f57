// The mLSTM's gates and its division, for the list in ops/operators.h. linattn.models.mlstm runs
// weighted attention between the two.
#pragma once

#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops {
class Library;
}

namespace linattn::ops::mlstm {

Operator& gates_operator();
void run_gates(Call& call, const Cpu& device);
void run_gates(Call& call, const Cuda& device);

Operator& output_operator();
void run_output(Call& call, const Cpu& device);
void run_output(Call& call, const Cuda& device);

// _mlstm_output_, which overwrites the numerator. On the CPU a large result's fresh pages cost more
// than the division. The Python package calls it only in eager mode.
void define_output_in_place(Library& library);

}  // namespace linattn::ops::mlstm
