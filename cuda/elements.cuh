// Single numbers: the four dtypes, and the feature maps with their derivatives.
#pragma once

#include <cmath>

#include "core/gates.h"
#include "cuda/warp.cuh"

namespace linattn::cuda {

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
LINATTN_DEVICE T decay_of(T log) {
  return log < kLowestLog<T> ? 0 : std::exp(log);
}

template <class T>
LINATTN_DEVICE Fade<T> fade_of(T log) {
  return Fade<T>::template of<T>(log, decay_of(log));
}

// What "l2norm" multiplies a row by, given the sum of its squares.
template <class T>
LINATTN_DEVICE T l2_factor(T squares) {
  return 1 / std::sqrt(squares + T(kL2NormEps));
}

// phi(x), with its row's l2_factor or 1. kRough suits a result that is rounded to 16 bits.
template <bool kRough = false, class T>
LINATTN_DEVICE T feature(FeatureMap map, T x, T factor) {
  if (map == FeatureMap::kRelu) return x < 0 ? 0 : x;
  if (map != FeatureMap::kElu) return x * factor;
  if constexpr (kRough) {
    const float below = ptx::exp2(x * 1.44269504F);
    return x > 0 ? x + 1 : below;
  } else {
    return x > 0 ? x + 1 : std::exp(x);
  }
}

// The gradient of x, given y = phi(x) and its gradient. "l2norm" also needs its row's factor and
// `along`, the sum of y * grad.
template <class T>
LINATTN_DEVICE T input_grad(FeatureMap map, T y, T grad, T factor, T along) {
  if (map == FeatureMap::kElu) return y > 1 ? grad : grad * y;
  if (map == FeatureMap::kRelu) return y == 0 ? 0 : grad;
  return map == FeatureMap::kL2Norm ? (grad - y * along) * factor : grad;
}

// One warp reads a row into `to`, through phi, and returns its factor. Lane l writes the columns
// l, l + 32, ...
template <class T>
LINATTN_DEVICE T read_features(DType dtype, FeatureMap map, const std::byte* row, int width,
                               T* to) {
  T squares = 0;
  for (int c = lane(); c < width; c += kWarp) {
    to[c] = load_element<T>(dtype, row, c);
    squares += to[c] * to[c];
  }
  const T factor = map == FeatureMap::kL2Norm ? l2_factor(sum_lanes(squares)) : 1;
  for (int c = lane(); c < width; c += kWarp) to[c] = feature(map, to[c], factor);
  return factor;
}

}  // namespace linattn::cuda
