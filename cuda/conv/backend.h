// The short convolution on CUDA. It knows nothing of torch: the caller lends it a stream.
// Calls go to the current device and never wait for it.
#pragma once

#include "conv/problem.h"

namespace linattn::cuda::conv {

using namespace linattn::conv;

// Whether a thread takes four channels at once, as one load.
bool takes_packs(const Problem& problem);

// The first size of Gradients::shares.
std::int64_t share_count(const Problem& problem);

// A forward call, a step or a backward call. `stream` is a cudaStream_t.
void convolve(const Problem& problem, void* stream);

}  // namespace linattn::cuda::conv
