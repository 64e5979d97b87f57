// Chooses the instruction set at run time.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/cpu.h"

namespace linattn::cpu {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
extern const Kernels kPairedKernels;
}  // namespace avx512

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{{"portable", &portable::kKernels}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back({"avx2", &avx2::kKernels});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return isas;
  }
  isas.push_back({"avx512", &avx512::kKernels});
  if (__builtin_cpu_supports("avx512bf16"))
    isas.push_back({"avx512_bf16", &avx512::kPairedKernels});
#endif
  return isas;
}

Isa choose_isa(std::string_view cap) {
  constexpr std::array<std::string_view, 4> kNames{"portable", "avx2", "avx512", "avx512_bf16"};
  if (!cap.empty() && std::ranges::find(kNames, cap) == kNames.end()) {
    throw std::invalid_argument(
        "LINATTN_CPU_ISA must be portable, avx2, avx512 or avx512_bf16, got '" + std::string(cap) +
        "'");
  }
  const std::vector<Isa> isas = supported_isas();
  const auto capped = std::ranges::find(isas, cap, &Isa::name);
  return capped == isas.end() ? isas.back() : *capped;
}

const Isa& default_isa() {
  static const Isa isa = [] {
    const char* cap = std::getenv("LINATTN_CPU_ISA");
    return choose_isa(cap == nullptr ? "" : cap);
  }();
  return isa;
}

}  // namespace linattn::cpu
