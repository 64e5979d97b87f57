#pragma once

#include "base/portability.h"

namespace linattn {

// sigmoid(p), given tail = exp(-|p|). Lanes is a number or a vector.
template <class Lanes>
LINATTN_INLINE Lanes sigmoid_from(Lanes p, Lanes tail) {
  return (p < 0 ? tail : 1 - Lanes{}) / (1 + tail);
}

// silu'(p), given gate = sigmoid(p).
template <class Lanes>
LINATTN_INLINE Lanes silu_slope(Lanes p, Lanes gate) {
  return gate * (1 + p * (1 - gate));
}

}  // namespace linattn
