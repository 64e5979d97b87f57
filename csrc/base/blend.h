// The gradient of an attention that shares its denominator with another.
#pragma once

namespace linattn {

// One token's result is mean = share out + (1 - share) other, where `out` is a weighted mean of
// values and `share` is its part of all the weights. A value v of weight w in `out` then gives
// log w the gradient
//
//   share w (d(mean) . v - d(mean) . out - offset),      offset = d(mean) . (mean - out).
//
// The default is an attention that stands alone.
template <class T>
struct Blend {
  T share = 1;
  T offset = 0;
};

}  // namespace linattn
