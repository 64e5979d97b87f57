// Stands where the CUDA back end would, in a build without it.
#include <c10/util/Exception.h>

#include "ops/library.h"
#include "ops/operators.h"

namespace linattn::ops {
namespace {

void refuse(Call& /*call*/) {
  TORCH_CHECK(false,
              "linattn: got CUDA tensors, but this build has no CUDA kernels, "
              "because " LINATTN_WITHOUT_CUDA_BECAUSE
              ". With the CUDA toolkit installed, rebuild it:\n    LINATTN_CUDA=ON pip install "
              "--no-build-isolation --no-cache-dir --force-reinstall --no-deps <linattn's source>");
}

const Library kRefusals("linattn", [](Library& library) {
  for (const Implementation<Cpu>& entry : operators<Cpu>())
    library.implement(*entry.op, c10::DispatchKey::CUDA, refuse);
});

}  // namespace
}  // namespace linattn::ops
