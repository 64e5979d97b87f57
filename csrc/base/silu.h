#pragma once

#include <cmath>

#include "base/portability.h"

namespace linattn {

// sigmoid(p), given tail = exp(-|p|). Lanes is a number or a vector.
template <class Lanes>
LINATTN_INLINE Lanes sigmoid_from(Lanes p, Lanes tail) {
  return (p < 0 ? tail : 1 - Lanes{}) / (1 + tail);
}

template <class T>
LINATTN_INLINE T exp_of(T x) {
  if constexpr (sizeof(T) == 4) {
    return expf(x);
  } else {
    return exp(x);
  }
}

// exp(-|x|), from which sigmoid and softplus follow without overflow.
template <class T>
LINATTN_INLINE T tail_of(T x) {
  return exp_of(-magnitude(x));
}

template <class T>
LINATTN_INLINE T sigmoid(T x) {
  return sigmoid_from(x, tail_of(x));
}

// silu'(p), given gate = sigmoid(p).
template <class Lanes>
LINATTN_INLINE Lanes silu_slope(Lanes p, Lanes gate) {
  return gate * (1 + p * (1 - gate));
}

}  // namespace linattn
