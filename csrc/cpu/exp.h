#pragma once

#include "cpu/simd.h"

namespace linattn::cpu::LINATTN_ISA {

// exp(x) for x <= 0, within 3 ulp. Results near the subnormal range are 0, and NaN stays NaN.
// With x = n ln 2 + r and |r| <= ln 2 / 2, it is 2^n times a polynomial in r.
template <class T>
LINATTN_INLINE Vec<T> exp_nonpositive(Vec<T> x) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissa = kSingle ? 23 : 52;
  constexpr T kLowest = kSingle ? -88 : -709;  // where n makes the exponent field 0
  // Adding this rounds to an integer and leaves the biased exponent in the last bits.
  constexpr T kRounder = T(3ULL << (kMantissa - 1)) + (kSingle ? 127 : 1023);
  constexpr T kLn2High = 0.693145751953125;  // n times this is exact
  constexpr T kLn2Low = 1.42860682030941723212e-6;

  x = x < kLowest ? splat(kLowest) : x;
  const Vec<T> rounded = x * T(1.4426950408889634074) + kRounder;
  const Vec<T> n = rounded - kRounder;
  const Vec<T> r = x - n * kLn2High - n * kLn2Low;

  Vec<T> series;
  if constexpr (kSingle) {  // a minimax fit of the relative error
    series = ((((r * 0.00829030624F + 0.0418979759F) * r + 0.166676366F) * r + 0.499991492F) * r +
              0.999999707F) *
                 r +
             1;
  } else {  // Taylor's
    series = splat(T(1));
    LINATTN_UNROLL
    for (int term = 13; term > 0; --term) series = series * (r * (T(1) / T(term))) + 1;
  }
  return series * bit_cast<Vec<T>>(bit_cast<Vec<Bits<T>>>(rounded) << kMantissa);
}

}  // namespace linattn::cpu::LINATTN_ISA
