// torch.ops.linattn._streamed_linear: torch's `linear` on cpu/linear's kernel. The Python package
// decides when to call it, and only in eager mode.
#pragma once

#include "ops/library.h"

namespace linattn::ops {

void define_streamed_linear(Library& library);

}  // namespace linattn::ops
