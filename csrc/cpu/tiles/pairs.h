// Pairs of bfloat16 numbers, each in the place of one float, and their dot products.
//
// Only some processors with AVX-512 have these instructions. The compiler emits them only for the
// intrinsics here, so one build serves both kinds.
#pragma once

#include "cpu/tiles/storage.h"

namespace linattn::cpu::LINATTN_ISA {

// All lanes of a and then all of b, rounded to nearest even.
LINATTN_INLINE Vec<float> pair_neighbours(Vec<float> a, Vec<float> b) {
#ifdef __AVX512BF16__
  return bit_cast<Vec<float>>(_mm512_cvtne2ps_pbh(b, a));
#else
  BFloat16 halves[2 * kLanes<float>];
  store(halves, a);
  store(halves + kLanes<float>, b);
  return __builtin_bit_cast(Vec<float>, halves);
#endif
}

// Each lane of a with the same lane of b.
LINATTN_INLINE Vec<float> pair_lanes(Vec<float> a, Vec<float> b) {
  using Halves = Vec<std::uint16_t>;
  const auto halves = bit_cast<Halves>(pair_neighbours(a, b));
  return bit_cast<Vec<float>>(
      shuffle<std::uint16_t>(halves, halves, [](int i) { return i / 2 + i % 2 * kLanes<float>; }));
}

// Adds to each lane of `sum` the dot product of that lane's two pairs.
LINATTN_INLINE void add_dot_products(Vec<float>& sum, Vec<float> a, Vec<float> b) {
#ifdef __AVX512BF16__
  sum = _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
#else
  const auto low = [](Vec<float> x) { return bit_cast<Vec<float>>(bit_cast<Words>(x) << 16); };
  const auto high = [](Vec<float> x) {
    return bit_cast<Vec<float>>(bit_cast<Words>(x) & 0xffff0000);
  };
  sum += high(a) * high(b);
  sum += low(a) * low(b);
#endif
}

// A way to multiply for Tile::add_product.
struct PairProduct {
  static constexpr int kTerms = 2;

  LINATTN_INLINE static void add(Vec<float>& sum, Vec<float> pairs, float pair) {
    add_dot_products(sum, pairs, bit_cast<Vec<float>>(Words{} + bit_cast<std::uint32_t>(pair)));
  }
};

}  // namespace linattn::cpu::LINATTN_ISA
