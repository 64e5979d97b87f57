// Linear attention, for the list in ops/operators.h.
#pragma once

#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops::attention {

Operator& get_operator();
Operator& gated_operator();
Operator& weighted_operator();
Operator& rwkv6_operator();
Operator& rwkv7_operator();
Operator& ssd_operator();

void run(Call& call, const Cpu& device);
void run(Call& call, const Cuda& device);

}  // namespace linattn::ops::attention
