// The tensor-core kernels: two dtypes, two widths and three passes, with and without decay.
#include "cuda/tensor_core_sweep.cuh"

namespace linattn::cuda {
namespace {

// Asking for more blocks per multiprocessor makes every instance spill.
// Even jobs play the first role and odd jobs the second, unless the pass has just one.
template <DType kDType, class S, Role kFirst, Role kSecond>
__global__ void __launch_bounds__(S::kThreads, 1)
    tensor_core_kernel(const __grid_constant__ Work work) {
  const Route route = route_of(work, blockIdx.x);
  if (!route.task) return;
  if (kFirst == kSecond || role_of(work, blockIdx.x) == kFirst) {
    TensorCoreSweep<kDType, S, kFirst>(work, route).run();
  } else {
    TensorCoreSweep<kDType, S, kSecond>(work, route).run();
  }
}

template <DType kDType, class S, Role kFirst, Role kSecond = kFirst>
void launch_roles(const Work& work, cudaStream_t stream) {
  constexpr std::size_t kShared =
      greater(sizeof(typename TensorCoreSweep<kDType, S, kFirst>::Shared),
              sizeof(typename TensorCoreSweep<kDType, S, kSecond>::Shared));
  static_assert(kShared <= 99 << 10, "the most that a consumer card gives a block");
  launch(tensor_core_kernel<kDType, S, kFirst, kSecond>, {job_count(work), S::kThreads, kShared},
         stream, work);
}

template <DType kDType, class S>
void launch_shape(const Work& work, cudaStream_t stream) {
  const Role role = role_of(work, 0);
  if (role == Role::kOutput) {
    launch_roles<kDType, S, Role::kOutput>(work, stream);
  } else if (role == Role::kQueryGrad) {
    launch_roles<kDType, S, Role::kQueryGrad>(work, stream);
  } else {
    launch_roles<kDType, S, Role::kValueGrad, Role::kKeyGrad>(work, stream);
  }
}

template <DType kDType, int kWidth>
void launch_width(const Work& work, cudaStream_t stream) {
  if (work.problem.log_decay) {
    launch_shape<kDType, Shape<kWidth, true>>(work, stream);
  } else {
    launch_shape<kDType, Shape<kWidth, false>>(work, stream);
  }
}

}  // namespace

template <DType kDType>
void launch_on_tensor_cores(const Work& work, cudaStream_t stream) {
  if (work.problem.key_dim <= 64 && work.problem.value_dim <= 64) {
    launch_width<kDType, 64>(work, stream);
  } else {
    launch_width<kDType, 128>(work, stream);
  }
}

template void launch_on_tensor_cores<DType::kBFloat16>(const Work&, cudaStream_t);
template void launch_on_tensor_cores<DType::kFloat16>(const Work&, cudaStream_t);

}  // namespace linattn::cuda
