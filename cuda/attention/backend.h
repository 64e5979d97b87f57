// Linear attention on CUDA. It knows nothing of torch: the caller lends it a stream and a
// workspace.
//
// Calls go to the current device and never wait for it. Rows of query, key, value, the output and
// their gradients must start on a multiple of kRowAlignment bytes whenever their length is one.
#pragma once

#include "attention/problem.h"

namespace linattn::cuda::attention {

using namespace linattn::attention;

inline constexpr int kRowAlignment = 16;

// Whether attend() runs on tensor cores. All else takes the general kernel.
bool uses_tensor_cores(const Problem& problem);

// What attend() needs for this problem. Its contents do not matter.
std::int64_t workspace_bytes(const Problem& problem);

// A forward or a backward call. `stream` is a cudaStream_t.
void attend(const Problem& problem, std::byte* workspace, void* stream);

// One token, in place on `problem.final`.
void step(const Problem& problem, void* stream);

}  // namespace linattn::cuda::attention
