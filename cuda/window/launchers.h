// What each file of kernels offers backend.cpp.
#pragma once

#include "cuda/launch.h"
#include "cuda/window/backend.h"

namespace linattn::cuda::window {

inline constexpr int kWidestForTensorCores = 128;

// kOutput and the passes that give gradients.
template <DType kDType>
void launch_tensor_cores(const Problem& problem, Pass pass, cudaStream_t stream);
void launch_general(const Problem& problem, Pass pass, cudaStream_t stream);

// rows.cu
void launch_deltas(const Problem& problem, cudaStream_t stream);
void launch_advance(const Problem& problem, cudaStream_t stream);
void launch_gather(const Gather& gather, cudaStream_t stream);

}  // namespace linattn::cuda::window
