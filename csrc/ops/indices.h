// The checks of what a call's cu_seqlens and a step's indices hold, for every operator. The CPU
// refuses wrong ones. A GPU gives NaN instead, since an error would have to wait for it.
#pragma once

#include "base/pool.h"
#include "base/sequences.h"
#include "ops/call.h"
#include "ops/devices.h"

namespace linattn::ops {

// The call's sequences, packed or not, and a step's pool. Their integers are absent if the call has
// none.
Sequences sequences_of(const Call& call);
Pool pool_of(const Call& call);

// Refuses offsets that do not rise from 0 to at most the length, and the faults of
// base/pool_faults.h. The call's tensors are on the CPU.
void refuse_wrong_indices(const Call& call);

// Runs an operator's CUDA kernels, and gives NaN for wrong indices as cuda/indices/backend.h says.
void run_with_checked_indices(void (*run)(Call&, const Cuda&), Call& call, const Cuda& device);

}  // namespace linattn::ops
