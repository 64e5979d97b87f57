// The fused kernels of one dtype and width: one for each pass.
#pragma once

#include "cuda/attention/fused/sweep.cuh"

namespace linattn::cuda::attention {

// Asking for more blocks per multiprocessor makes every instance spill.
template <class First, class Second>
__global__ void __launch_bounds__(First::Shape::kThreads, 1)
    fused_kernel(const __grid_constant__ Work work) {
  if (work.problem.in_place) __builtin_unreachable();  // which drops the routes' code for a pool
  const Route route = work.route(blockIdx.x);
  if (!route.task) return;
  if (std::is_same_v<First, Second> || work.role(blockIdx.x) == First::kRole) {
    FusedSweep<First>(work, route).run();
  } else {
    FusedSweep<Second>(work, route).run();
  }
}

template <class First, class Second = First>
void launch_variants(const Work& work, cudaStream_t stream) {
  constexpr std::size_t kShared =
      greater(sizeof(SharedMemory<First>), sizeof(SharedMemory<Second>));
  static_assert(kShared <= kMostSharedBytes);
  launch(fused_kernel<First, Second>, {work.jobs(), First::Shape::kThreads, kShared}, stream, work);
}

template <DType kDType, int kWidth>
void launch_fused(const Work& work, cudaStream_t stream) {
  if (work.even_role == Role::kOutput) {
    launch_variants<Variant<kDType, kWidth, Role::kOutput>>(work, stream);
  } else if (work.even_role == Role::kQueryGrad) {
    launch_variants<Variant<kDType, kWidth, Role::kQueryGrad>>(work, stream);
  } else {
    launch_variants<Variant<kDType, kWidth, Role::kValueGrad>,
                    Variant<kDType, kWidth, Role::kKeyGrad>>(work, stream);
  }
}

}  // namespace linattn::cuda::attention
