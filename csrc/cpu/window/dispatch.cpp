// The builds of kernels.cpp, by instruction set.
#include "cpu/window/backend.h"

namespace linattn::cpu::window {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

const Kernels& kernels_for([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx2) return avx2::kKernels;
  if (isa >= Isa::kAvx512) return avx512::kKernels;
#endif
  return portable::kKernels;
}

}  // namespace linattn::cpu::window
