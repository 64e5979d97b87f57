// The gated RMS norm, for the list in ops/operators.h.
#pragma once

#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops::norm {

Operator& get_operator();

void run(Call& call, const Cpu& device);
void run(Call& call, const Cuda& device);

}  // namespace linattn::ops::norm
