#pragma once

#include "ops/stack.h"

namespace linattn::ops {

// The Autograd kernel of every form.
void autograd_kernel(const Signature& signature, Stack& stack);

// An operator that is never called. It has a kernel for each device whose back end saves
// checkpoints, which tells autograd when to set Call::saves.
inline constexpr const char* kSavingDevices = "_saving_devices";

// A graph's node holds plain values alone, so it finds its operator again by name. This must be
// called before any of the operator's kernels, while the library loads.
void remember_for_backward(const Operator& op);

}  // namespace linattn::ops
