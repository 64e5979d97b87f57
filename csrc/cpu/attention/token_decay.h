// The decay of a token, or of several in a row, as a step applies it.
#pragma once

#include "cpu/attention/features.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Stands in for an absent operand.
template <class T>
alignas(kVectorBytes) inline constexpr T kZeros[kMaxDim] = {};

// Each key channel's decay is kept + rate. See DecayFactor: a weak decay has `kept` = 1 and
// `rate` = expm1(g), and any other has 0 and exp(g).
template <class T>
struct TokenDecay {
  static constexpr int kPerChannel = -1;
  static constexpr int kShared = 0;  // all channels have the same decay, which fills one vector
  static constexpr Vec<T> kOnes = Vec<T>{} + 1;

  const T* kept;
  const T* rate;
  int mask;  // of a channel's index: kPerChannel or kShared

  LINATTN_INLINE static TokenDecay none() {
    return {reinterpret_cast<const T*>(&kOnes), kZeros<T>, kShared};
  }

  LINATTN_INLINE bool is_none() const { return rate == kZeros<T>; }

  // The vectors from channel c on.
  LINATTN_INLINE Vec<T> kept_at(int c) const { return load(kept + (c & mask)); }
  LINATTN_INLINE Vec<T> rate_at(int c) const { return load(rate + (c & mask)); }
  LINATTN_INLINE Vec<T> factor_at(int c) const { return kept_at(c) + rate_at(c); }
};

// A state's decay, plus what a token adds.
template <class Vector, class... Added>
LINATTN_INLINE Vector decayed(Vector state, Vector kept, Vector rate, Added... added) {
  const Vector change = ((state * rate) + ... + added);
  if constexpr (kVectorBytes == 64) {  // a masked addition leaves the multipliers free
    return kept != 0 ? change + state : change;
  } else {
    return state * kept + change;
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
