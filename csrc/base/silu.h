#pragma once

#include "base/portability.h"

namespace linattn {

// silu'(p), given gate = sigmoid(p). Lanes is a number or a vector.
template <class Lanes>
LINATTN_INLINE Lanes silu_slope(Lanes p, Lanes gate) {
  return gate * (1 + p * (1 - gate));
}

}  // namespace linattn
