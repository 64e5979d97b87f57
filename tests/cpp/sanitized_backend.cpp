// Puts the sanitized kernels under the contract. They have AVX-512's vector width and tile shapes
// in baseline instructions, so that any machine tests those.
#include "cpu_backend.h"
#include "linear_check.h"

namespace linattn::cpu::attention::wide {
extern const Kernels kKernels;
extern const Kernels kPairedKernels;
}  // namespace linattn::cpu::attention::wide

namespace linattn::cpu::conv::wide {
extern const Kernels kKernels;
}

namespace linattn::cpu::linear::wide {
extern const Kernels kKernels;
}

namespace linattn::cpu::norm::wide {
extern const Kernels kKernels;
}

namespace linattn::cpu::scan::wide {
extern const Kernels kKernels;
}

namespace linattn::cpu::window::wide {
extern const Kernels kKernels;
}

namespace linattn::test {

TEST(Linear, MultipliesAnySizes) { check_linear(cpu::linear::wide::kKernels); }

std::vector<Backend> backends() {
  return {
      backend_of("wide", cpu::attention::wide::kKernels, cpu::conv::wide::kKernels,
                 cpu::scan::wide::kKernels, cpu::window::wide::kKernels, cpu::norm::wide::kKernels),
      backend_of("wide_paired", cpu::attention::wide::kPairedKernels, cpu::conv::wide::kKernels,
                 cpu::scan::wide::kKernels, cpu::window::wide::kKernels,
                 cpu::norm::wide::kKernels)};
}

}  // namespace linattn::test
