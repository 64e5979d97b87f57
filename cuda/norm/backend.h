// The gated RMS norm on CUDA. It knows nothing of torch: the caller lends it a stream.
// Calls go to the current device and never wait for it.
#pragma once

#include "norm/problem.h"

namespace linattn::cuda::norm {

using namespace linattn::norm;

// The first size of Gradients::shares.
std::int64_t share_count(const Problem& problem);

// A forward call in one launch, or a backward call, which sums the shares of the weight's gradient
// in a second one. `stream` is a cudaStream_t.
void normalize(const Problem& problem, void* stream);

}  // namespace linattn::cuda::norm
