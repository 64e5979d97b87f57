// A piece is the adjacent channels that a thread takes at once: eight where the tensors are aligned
// for loads of 16 bytes, and otherwise one. Dtypes are chosen at run time, which costs little
// beside the wait for memory.
#pragma once

#include "cuda/norm/backend.h"
#include "cuda/tiles/packs.cuh"

namespace linattn::cuda::norm {

inline constexpr int kWidePiece = 8;

// Loaded bits that are not yet widened, so that several loads can be under way together.
template <class T, int kWidth>
struct Piece;

template <class T>
struct Piece<T, 1> {
  using Number = T;
  static constexpr int kWidth = 1;

  T value = 0;

  LINATTN_DEVICE void fetch(DType dtype, const std::byte* from) {
    value = load_element<T>(dtype, from, 0);
  }
  LINATTN_DEVICE void widen(DType /*dtype*/, T (&to)[1]) const { to[0] = value; }
  LINATTN_DEVICE static void store(DType dtype, std::byte* to, const T (&from)[1]) {
    store_element(dtype, to, 0, from[0]);
  }
};

template <>
struct Piece<float, kWidePiece> {
  using Number = float;
  using Words = Pack<std::uint32_t>;
  static constexpr int kWidth = kWidePiece;

  Words low = {}, high = {};  // half precision fills only the first

  LINATTN_DEVICE void fetch(DType dtype, const std::byte* from) {
    low = reinterpret_cast<const Words*>(from)[0];
    if (dtype == DType::kFloat32) high = reinterpret_cast<const Words*>(from)[1];
  }

  LINATTN_DEVICE void widen(DType dtype, float (&to)[kWidth]) const {
    const auto fill = [&](auto number) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) to[e] = number(e);
    };
    if (dtype == DType::kBFloat16) {
      fill([&](int e) { return unpack<DType::kBFloat16>(low[e / 2], e % 2); });
    } else if (dtype == DType::kFloat16) {
      fill([&](int e) { return unpack<DType::kFloat16>(low[e / 2], e % 2); });
    } else {
      fill([&](int e) { return __uint_as_float(e < 4 ? low[e % 4] : high[e % 4]); });
    }
  }

  LINATTN_DEVICE static void store(DType dtype, std::byte* to, const float (&from)[kWidth]) {
    auto* words = reinterpret_cast<Words*>(to);
    if (dtype == DType::kBFloat16) {
      *words =
          Words::of([&](int w) { return pack<DType::kBFloat16>(from[2 * w], from[2 * w + 1]); });
    } else if (dtype == DType::kFloat16) {
      *words =
          Words::of([&](int w) { return pack<DType::kFloat16>(from[2 * w], from[2 * w + 1]); });
    } else {
      words[0] = Words::of([&](int w) { return __float_as_uint(from[w]); });
      words[1] = Words::of([&](int w) { return __float_as_uint(from[4 + w]); });
    }
  }
};

}  // namespace linattn::cuda::norm
