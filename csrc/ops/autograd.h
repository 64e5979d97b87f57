#pragma once

#include "ops/stack.h"

namespace linattn::ops {

// The Autograd kernel of every form.
void autograd_kernel(const Signature& signature, Stack& stack);

// A graph's node holds plain values alone, so it finds its operator again by name. This must be
// called before any of the operator's kernels, while the library loads.
void remember_for_backward(const Operator& op);

}  // namespace linattn::ops
