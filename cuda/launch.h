// What the launchers of the kernels share, and what each offers to backend.cpp.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>
#include <string>

#include "core/route.h"

namespace linattn::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("linattn: CUDA failed: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr which) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// The current device.
struct Device {
  int multiprocessors;
  int shared_bytes;  // the most that a block may ask for
};

struct Grid {
  std::int64_t blocks;
  int threads;
  std::size_t shared_bytes = 0;
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
            const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw std::invalid_argument("linattn: too many heads for one CUDA launch; split the batch");
  }
  if (grid.shared_bytes > 48 << 10) {  // always to the same limit, since host threads share it
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// One pass of a call: a kernel's parameter.
struct Work {
  Problem problem;
  Plan plan;
  Pass pass;
  int part = 0;  // of the pass's two roles, under the delta rule
};

// In the keys' pass each task is two jobs, for the gradients of the value and of the key. Under the
// delta rule the second needs the first, so they are two launches.
LINATTN_INLINE int jobs_per_task(const Work& work) {
  return work.pass == Pass::kKeyGrad && !work.problem.beta ? 2 : 1;
}

LINATTN_INLINE std::int64_t job_count(const Work& work) {
  return task_count(work.problem, work.plan, work.pass) * jobs_per_task(work);
}

template <DType kDType>
void launch_on_tensor_cores(const Work& work, cudaStream_t stream);

std::int64_t general_scratch_bytes(const Problem& problem, const Plan& plan, const Device& device);
void launch_general(const Work& work, const Device& device, std::byte* scratch,
                    cudaStream_t stream);

void launch_scan(const Work& work, cudaStream_t stream);
void launch_sum_decay(const Work& work, cudaStream_t stream);
void launch_decay_grad(const Work& work, cudaStream_t stream);
void launch_clear_tail(const Problem& problem, const Device& device, cudaStream_t stream);
void launch_step(const Problem& problem, cudaStream_t stream);

}  // namespace linattn::cuda
