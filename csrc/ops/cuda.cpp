#include "ops/cuda.h"

#include <ATen/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/registration.h"

namespace linattn::ops {
namespace {

void* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

Results run_cuda(Call call) {
  const c10::OptionalDeviceGuard guard(at::device_of(call.query));
  return run_on(cuda_backend<current_stream>(), call);
}

}  // namespace

TORCH_LIBRARY_IMPL(linattn, CUDA, m) { implement<run_cuda>(m); }

}  // namespace linattn::ops
