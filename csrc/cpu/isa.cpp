#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace linattn::cpu {
namespace {

constexpr std::array<std::string_view, 4> kNames{"portable", "avx2", "avx512", "avx512_bf16"};

}  // namespace

std::string_view name_of(Isa isa) { return kNames.at(static_cast<std::size_t>(isa)); }

std::vector<std::string_view> processor_features() {
  std::vector<std::string_view> features;
#ifdef __x86_64__
#define LINATTN_DETECT(name) \
  if (__builtin_cpu_supports(name)) features.emplace_back(name)
  LINATTN_DETECT("sse3");
  LINATTN_DETECT("ssse3");
  LINATTN_DETECT("sse4.1");
  LINATTN_DETECT("sse4.2");
  LINATTN_DETECT("popcnt");
  LINATTN_DETECT("avx");
  LINATTN_DETECT("avx2");
  LINATTN_DETECT("fma");
  LINATTN_DETECT("avx512f");
  LINATTN_DETECT("avx512bw");
  LINATTN_DETECT("avx512dq");
  LINATTN_DETECT("avx512vl");
  LINATTN_DETECT("avx512bf16");
#undef LINATTN_DETECT
  // Not every compiler's __builtin_cpu_supports knows this one.
  std::array<unsigned, 4> words{};
  auto& [eax, ebx, ecx, edx] = words;
  if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0)
    features.emplace_back("f16c");
#endif
  return features;
}

// Each list has the flags of that build in cmake/CpuKernels.cmake, and all that they imply.
std::vector<Isa> supported_isas(const std::vector<std::string_view>& features) {
  const auto has = [&](std::initializer_list<std::string_view> needed) {
    return std::ranges::all_of(needed, [&](std::string_view name) {
      return std::ranges::find(features, name) != features.end();
    });
  };
  std::vector<Isa> isas{Isa::kPortable};
  if (!has({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "fma", "f16c"}))
    return isas;
  isas.push_back(Isa::kAvx2);
  if (!has({"avx512f", "avx512bw", "avx512dq", "avx512vl"})) return isas;
  isas.push_back(Isa::kAvx512);
  if (has({"avx512bf16"})) isas.push_back(Isa::kAvx512Bf16);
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
