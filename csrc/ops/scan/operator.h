// The diagonal scans, for the list in ops/operators.h: a table for each recurrence, and one
// adapter.
#pragma once

#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops::scan {

Operator& gated_operator();
Operator& selective_operator();
Operator& rwkv4_operator();

void run(Call& call, const Cpu& device);
void run(Call& call, const Cuda& device);

}  // namespace linattn::ops::scan
