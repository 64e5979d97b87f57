// torch.ops.linattn._mamba2_step: the three operators of nn.Mamba2's step and the views between
// them, which cost more in Python than their kernels take. The block calls it only in eager mode.
#pragma once

#include "ops/library.h"

namespace linattn::ops {

void define_mamba2_step(Library& library);

}  // namespace linattn::ops
