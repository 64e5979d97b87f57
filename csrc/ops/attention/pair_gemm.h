// Lends torch's brgemm to the CPU kernels, which is how their bfloat16 products reach AMX.
#pragma once

#include <ATen/native/CPUBlas.h>

#include <cstdlib>
#include <string>

#include "cpu/pair_gemm.h"

namespace linattn::ops::attention {

// Without AMX the kernels' own products are faster. LINATTN_CPU_BRGEMM overrides that choice.
inline bool prefers_brgemm() {
  static const std::string setting = [] {
    const char* text = std::getenv("LINATTN_CPU_BRGEMM");
    return text == nullptr ? "" : text;
  }();
  TORCH_CHECK_VALUE(setting.empty() || setting == "0" || setting == "1",
                    "linattn: LINATTN_CPU_BRGEMM must be 0 or 1, got '", setting, "'");
  // torch packs bfloat16 only for AMX, and only while oneDNN is enabled.
  return setting.empty() ? at::native::cpublas::could_pack(at::kBFloat16) : setting == "1";
}

inline cpu::PairGemm torch_pair_gemm() {
  using Words = cpu::PairGemm::Words;
  if (!prefers_brgemm()) return {};
  const auto multiply = [](int rows, int columns, int pairs, Words left, Words right, Words sums) {
    at::native::cpublas::brgemm(rows, columns, std::int64_t{2} * pairs, 2 * left.stride,
                                right.stride, sums.stride, /*add_C=*/false,
                                reinterpret_cast<const at::BFloat16*>(left.data),
                                reinterpret_cast<const at::BFloat16*>(right.data), sums.data,
                                /*is_vnni=*/true);
  };
  return {multiply, [] { at::native::cpublas::brgemm_release(); }};
}

}  // namespace linattn::ops::attention
