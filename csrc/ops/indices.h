// The checks of what a call's cu_seqlens and slots hold, for every operator. The CPU refuses wrong
// ones. A GPU gives NaN instead, since an error would have to wait for it.
#pragma once

#include "base/pool.h"
#include "base/sequences.h"
#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops {

// The sequences of cu_seqlens, and the pool of slots. Their integers are absent if the call has
// none.
Sequences sequences_of(const Call& call);
Pool pool_of(const Call& call);

// Refuses offsets that do not rise from 0 to at most the length, and slots that repeat or are not
// below the state's rows. The call's tensors are on the CPU.
void refuse_wrong_indices(const Call& call);

// Runs an operator's CUDA kernels. Wrong offsets make all results NaN. A wrong slot makes its
// sequence's output NaN, and if it is repeated, its row of the state too.
void run_with_checked_indices(void (*run)(Call&, const Cuda&), Call& call, const Cuda& device);

}  // namespace linattn::ops
