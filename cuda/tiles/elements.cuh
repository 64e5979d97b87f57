// Single numbers: the four dtypes, and decays.
#pragma once

#include <cmath>

#include "base/gates.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda {

inline constexpr float kLog2E = 1.44269504F;

template <DType kDType>
LINATTN_DEVICE std::uint32_t pack(float low, float high) {
  return kDType == DType::kBFloat16 ? ptx::pack_bf16(low, high) : ptx::pack_f16(low, high);
}

// The low (0) or the high (1) number of a pair.
template <DType kDType>
LINATTN_DEVICE float unpack(std::uint32_t pair, int which) {
  if (kDType == DType::kFloat16) return ptx::widen_f16(which == 0 ? pair & 0xffff : pair >> 16);
  return __uint_as_float(which == 0 ? pair << 16 : pair & 0xffff0000);
}

// An element of a row of `dtype`, whose arithmetic is in T.
template <class T>
LINATTN_DEVICE T load_element(DType dtype, const std::byte* row, int column) {
  if (sizeof(T) == 8 || dtype == DType::kFloat32) return reinterpret_cast<const T*>(row)[column];
  const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(row)[column];
  return dtype == DType::kFloat16 ? unpack<DType::kFloat16>(bits, 0)
                                  : unpack<DType::kBFloat16>(bits, 0);
}

template <class T>
LINATTN_DEVICE void store_element(DType dtype, std::byte* row, int column, T x) {
  if (sizeof(T) == 8 || dtype == DType::kFloat32) {
    reinterpret_cast<T*>(row)[column] = x;
    return;
  }
  const auto single = static_cast<float>(x);
  reinterpret_cast<std::uint16_t*>(row)[column] = dtype == DType::kFloat16
                                                      ? pack<DType::kFloat16>(single, 0)
                                                      : pack<DType::kBFloat16>(single, 0);
}

template <class T>
LINATTN_DEVICE T rounded_to(DType dtype, T x) {
  if (sizeof(T) == 8 || dtype == DType::kFloat32) return x;
  const auto single = static_cast<float>(x);
  return dtype == DType::kFloat16 ? unpack<DType::kFloat16>(pack<DType::kFloat16>(single, 0), 0)
                                  : unpack<DType::kBFloat16>(pack<DType::kBFloat16>(single, 0), 0);
}

// To a few ulp, without a division in float32. It is 0 where the true one is subnormal.
LINATTN_DEVICE float fast_sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }
LINATTN_DEVICE double fast_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

template <class T>
LINATTN_DEVICE T decay_of(T log) {
  return log < kLowestLog<T> ? 0 : std::exp(log);
}

template <class T>
LINATTN_DEVICE DecayFactor<T> decay_factor(T log) {
  return DecayFactor<T>::template of<T>(log, decay_of(log));
}

}  // namespace linattn::cuda
