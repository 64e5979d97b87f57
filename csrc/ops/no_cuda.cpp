// Stands where the CUDA back end would, in a build without it.
#include "ops/registration.h"

namespace linattn::ops {
namespace {

Results refuse(Call /*call*/) {
  TORCH_CHECK(false,
              "linattn: got CUDA tensors, but this build has no CUDA kernels, "
              "because " LINATTN_WITHOUT_CUDA_BECAUSE
              ". With the CUDA toolkit installed, rebuild it:\n    LINATTN_CUDA=ON pip install "
              "--no-build-isolation --no-cache-dir --force-reinstall --no-deps <linattn's source>");
}

}  // namespace

TORCH_LIBRARY_IMPL(linattn, CUDA, m) { implement<refuse>(m); }

}  // namespace linattn::ops
