#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace linattn::cpu {
namespace {

constexpr std::array<std::string_view, 4> kNames{"portable", "avx2", "avx512", "avx512_bf16"};

}  // namespace

std::string_view name_of(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::kPortable};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back(Isa::kAvx2);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return isas;
  }
  isas.push_back(Isa::kAvx512);
  if (__builtin_cpu_supports("avx512bf16")) isas.push_back(Isa::kAvx512Bf16);
#endif
  return isas;
}

Isa choose_isa(std::string_view cap) {
  const auto index = std::find(kNames.begin(), kNames.end(), cap) - kNames.begin();
  if (!cap.empty() && index == std::ssize(kNames)) {
    throw std::invalid_argument(
        "LINATTN_CPU_ISA must be portable, avx2, avx512 or avx512_bf16, got '" + std::string(cap) +
        "'");
  }
  const Isa widest = supported_isas().back();
  return cap.empty() ? widest : std::min(widest, static_cast<Isa>(index));
}

Isa default_isa() {
  static const Isa isa = [] {
    const char* cap = std::getenv("LINATTN_CPU_ISA");
    return choose_isa(cap == nullptr ? "" : cap);
  }();
  return isa;
}

}  // namespace linattn::cpu
