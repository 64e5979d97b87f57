// Gives torch.ops.linattn the CUDA kernels.
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "ops/indices.h"
#include "ops/library.h"
#include "ops/operators.h"
#include "ops/signature.h"

namespace linattn::ops {
namespace {

const Library kCudaKernels("linattn", [](Library& library) {
  library.save_on(c10::DispatchKey::CUDA);
  for (const Implementation<Cuda>& entry : operators<Cuda>()) {
    library.implement(*entry.op, c10::DispatchKey::CUDA, [entry](Call& call) {
      const c10::DeviceGuard guard(entry.op->first_tensor(call).device());
      run_with_checked_indices(entry.run, call, {c10::cuda::getCurrentCUDAStream().stream()});
    });
  }
});

}  // namespace
}  // namespace linattn::ops
