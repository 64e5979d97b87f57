// Chooses among the builds of each operator's kernels.cpp, of which every instruction set has one.
#include "cpu/isa.h"

namespace linattn::cpu {

#ifdef __x86_64__
constexpr bool kHasWideBuilds = true;
#else
constexpr bool kHasWideBuilds = false;
#endif

// Defines the kernels_for() that cpu/<op>/backend.h declares. `with_bf16` names the kernels of the
// AVX-512 build that a processor with avx512_bf16 takes.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define LINATTN_KERNELS_FOR(op, with_bf16)                   \
  namespace op {                                             \
  struct Kernels;                                            \
  namespace portable {                                       \
  extern const Kernels kKernels;                             \
  }                                                          \
  namespace avx2 {                                           \
  extern const Kernels kKernels;                             \
  }                                                          \
  namespace avx512 {                                         \
  extern const Kernels kKernels, with_bf16;                  \
  }                                                          \
  const Kernels& kernels_for([[maybe_unused]] Isa isa) {     \
    if constexpr (kHasWideBuilds) {                          \
      if (isa == Isa::kAvx2) return avx2::kKernels;          \
      if (isa == Isa::kAvx512) return avx512::kKernels;      \
      if (isa == Isa::kAvx512Bf16) return avx512::with_bf16; \
    }                                                        \
    return portable::kKernels;                               \
  }                                                          \
  }
// NOLINTEND(bugprone-macro-parentheses)

LINATTN_KERNELS_FOR(attention, kPairedKernels)
LINATTN_KERNELS_FOR(conv, kKernels)
LINATTN_KERNELS_FOR(linear, kKernels)
LINATTN_KERNELS_FOR(mlstm, kKernels)
LINATTN_KERNELS_FOR(norm, kKernels)
LINATTN_KERNELS_FOR(scan, kKernels)
LINATTN_KERNELS_FOR(transpose, kKernels)
LINATTN_KERNELS_FOR(window, kKernels)

}  // namespace linattn::cpu
