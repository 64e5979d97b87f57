// Stands where the CUDA back end would, in a build without it.
#include "ops/registration.h"

namespace linattn::ops {
namespace {

Results refuse(Call /*call*/) {
  TORCH_CHECK(false,
              "linattn: got CUDA tensors, but this build has no CUDA kernels. Move the tensors to "
              "the CPU with .cpu().");
}

}  // namespace

TORCH_LIBRARY_IMPL(linattn, CUDA, m) { implement<refuse>(m); }

}  // namespace linattn::ops
