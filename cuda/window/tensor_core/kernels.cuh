// The tensor-core kernels: one for each pass and width.
#pragma once

#include "cuda/window/tensor_core/backward.cuh"
#include "cuda/window/tensor_core/forward.cuh"

namespace linattn::cuda::window {

// On one multiprocessor, as far as the registers go. Narrow heads fit one more only on Hopper.
#if __CUDA_ARCH__ == 900
inline constexpr int kNarrowBlocks = 4;
#else
inline constexpr int kNarrowBlocks = 3;
#endif
template <class V>
inline constexpr int kResidentBlocks =
    (V::kWidth == 64 ? kNarrowBlocks : 3) - (V::kOwnsKeys ? 1 : 0);

template <class V>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<V>)
    tensor_core_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Tasks tasks,
                       Pass pass) {
  if (thread_index() == 0) V::memory().task = {problem, pass, tasks, blockIdx.x};
  __syncthreads();
  if (V::task(problem).size() == 0) return;
  std::conditional_t<V::kPass == Pass::kOutput, Output<V>, Gradient<V>>(problem).run();
}

template <class V>
void launch_variant(const Problem& problem, Pass pass, cudaStream_t stream) {
  constexpr std::size_t kShared = sizeof(typename V::Memory);
  static_assert(kShared <= kMostSharedBytes);
  const Tasks tasks(problem, pass, kOwnTokens);
  launch(tensor_core_kernel<V>, {tasks.count(problem), kThreads, kShared}, stream, problem, tasks,
         pass);
}

template <DType kDType, int kWidth>
void launch_padded(const Problem& problem, Pass pass, cudaStream_t stream) {
  auto* variant = launch_variant<Variant<kDType, kWidth, Pass::kOutput>>;
  if (pass == Pass::kQueryGrad) variant = launch_variant<Variant<kDType, kWidth, Pass::kQueryGrad>>;
  if (owns_keys(pass)) variant = launch_variant<Variant<kDType, kWidth, Pass::kKeyGrad>>;
  variant(problem, pass, stream);
}

template <DType kDType>
void launch_tensor_cores(const Problem& problem, Pass pass, cudaStream_t stream) {
  const bool is_narrow = greater(problem.key.width, problem.value.width) <= 64;
  (is_narrow ? launch_padded<kDType, 64>
             : launch_padded<kDType, kWidestForTensorCores>)(problem, pass, stream);
}

}  // namespace linattn::cuda::window
