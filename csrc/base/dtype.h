// The four dtypes of tensors.
#pragma once

#include <cstdint>

#include "base/portability.h"

namespace linattn {

enum class DType : std::uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

LINATTN_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// The type of states and of all arithmetic.
LINATTN_INLINE constexpr DType state_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// One 16-bit number as a float, in integer instructions that every back end has.
LINATTN_INLINE float widen_half(DType dtype, std::uint32_t bits) {
  if (dtype == DType::kBFloat16) return __builtin_bit_cast(float, bits << 16);
  const std::uint32_t size = bits & 0x7fff;
  const std::uint32_t bias = size < 0x7c00 ? 127 - 15 : 255 - 31;
  const float x = size < 0x0400 ? static_cast<float>(size) * 0x1p-24F
                                : __builtin_bit_cast(float, (size << 13) + (bias << 23));
  return size == bits ? x : -x;
}

}  // namespace linattn
