// The window's softmax part on CUDA. It knows nothing of torch: the caller lends it a stream.
//
// Calls go to the current device and never wait for it. The rows of tokens, of states and of their
// gradients must start on a multiple of kRowAlignment bytes if their size is such a multiple. Those
// of the pool in kStep and kAdvance need not.
#pragma once

#include "window/gather.h"

namespace linattn::cuda::window {

using namespace linattn::window;

inline constexpr int kRowAlignment = 16;

// By the dtype and the widths. Such a call runs on tensor cores if its state's keys and values are
// in the tokens' dtype too, and all others on the general kernel.
bool fits_tensor_cores(const Problem& problem);

// `stream` is a cudaStream_t.
void run(const Problem& problem, Pass pass, void* stream);
void run(const Gather& gather, void* stream);

}  // namespace linattn::cuda::window
