// exp on vectors.
#pragma once

#include "base/gates.h"
#include "cpu/tiles/simd.h"

namespace linattn::cpu::LINATTN_ISA {

// Replaces each x <= 0 by exp(x), within 4 ulp. Results near the subnormal range are 0, and NaN
// stays NaN. With x = n ln 2 + r and |r| <= ln 2 / 2, it is 2^n times a polynomial in r.
// The vectors advance in step: one alone is a chain too long for the processor to overlap.
template <class T, int kCount>
LINATTN_INLINE void exp_nonpositive(Vec<T> (&x)[kCount]) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissa = kSingle ? 23 : 52;
  constexpr T kLowest = kSingle ? -88 : -709;  // where n makes the exponent field 0
  // Adding this rounds to an integer and leaves the biased exponent in the last bits.
  constexpr T kRounder = T(3ULL << (kMantissa - 1)) + (kSingle ? 127 : 1023);
  constexpr T kLn2High = 0.693145751953125;  // n times this is exact
  constexpr T kLn2Low = 1.42860682030941723212e-6;

  Vec<T> rounded[kCount];
  Vec<T> series[kCount];
  const auto horner = [&](T coefficient) LINATTN_LAMBDA {
    each<kCount>([&](int i) LINATTN_LAMBDA { series[i] = series[i] * x[i] + coefficient; });
  };
  each<kCount>([&](int i) LINATTN_LAMBDA { x[i] = at_least(x[i], kLowest); });
  each<kCount>([&](int i)
                   LINATTN_LAMBDA { rounded[i] = x[i] * T(1.4426950408889634074) + kRounder; });
  each<kCount>([&](int i) LINATTN_LAMBDA {
    const Vec<T> n = rounded[i] - kRounder;
    // A fused multiply-add does not round the product, and float32's ln 2 is nearly exact.
    x[i] = kSingle && kFuses ? x[i] - n * (kLn2High + kLn2Low) : x[i] - n * kLn2High - n * kLn2Low;
    series[i] = splat(T(kSingle ? 0.00829030624 : 1 / 6227020800.0));
  });
  if constexpr (kSingle) {  // a minimax fit of the relative error
    LINATTN_UNROLL
    for (const T term : {0.0418979759F, 0.166676366F, 0.499991492F, 0.999999707F, 1.0F})
      horner(term);
  } else {  // Taylor's, from 1 / 13! down
    T factorial = 6227020800.0;
    LINATTN_UNROLL
    for (int order = 13; order > 0; --order) horner(1 / (factorial /= order));
  }
  each<kCount>([&](int i) LINATTN_LAMBDA {
    x[i] = series[i] * bit_cast<Vec<T>>(bit_cast<Vec<Bits<T>>>(rounded[i]) << kMantissa);
  });
}

// The same for any x, since no one checks that a log decay is not positive.
template <class T, int kCount>
LINATTN_INLINE void exp_of(Vec<T> (&x)[kCount]) {
  constexpr T kHighest = sizeof(T) == 4 ? 89 : 710;  // where n makes the result infinite
  LINATTN_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = x[i] > kHighest ? splat(kHighest) : x[i];
  exp_nonpositive<T>(x);
}

template <class T>
LINATTN_INLINE Vec<T> exp_of(Vec<T> x) {
  Vec<T> one[1] = {x};
  exp_of<T>(one);
  return one[0];
}

// exp(-|x|), from which sigmoid and softplus follow without overflow.
template <class T>
LINATTN_INLINE Vec<T> tails_of(Vec<T> x) {
  Vec<T> tails[1] = {x < 0 ? x : -x};
  exp_nonpositive<T>(tails);
  return tails[0];
}

template <class T>
LINATTN_INLINE DecayFactor<Vec<T>> decay_factor(Vec<T> log) {
  return DecayFactor<Vec<T>>::template of<T>(log, exp_of<T>(log));
}

}  // namespace linattn::cpu::LINATTN_ISA
