// Mamba's step size, for both of its versions and every back end. Lanes is a number of type T, or a
// vector of them.
#pragma once

#include "base/portability.h"

namespace linattn {

// What stands for -inf where that would meet a 0 or itself. Twice this is still finite.
template <class T>
inline constexpr T kVeryLow = sizeof(T) == 4 ? T(-1e38) : T(-1e307);

// 2 atanh(r) / r for r <= 1/3, given the square of r.
template <class T, int kOrder = 1, class Lanes>
LINATTN_INLINE Lanes atanh_series(Lanes square) {
  if constexpr (kOrder == (sizeof(T) == 4 ? 13 : 31)) {
    return T(2) / kOrder - Lanes{};
  } else {
    return T(2) / kOrder + square * atanh_series<T, kOrder + 2>(square);
  }
}

// softplus(x) = max(x, 0) + log(1 + tail), where tail = exp(-|x|). The log is 2 atanh(ratio), for
// ratio = tail / (2 + tail).
template <class T, class Lanes>
LINATTN_INLINE Lanes softplus_from(Lanes x, Lanes ratio) {
  return (x < 0 ? Lanes{} : x) + ratio * atanh_series<T>(ratio * ratio);
}

// How dt + dt_bias becomes the step size: through softplus if that is asked for, then the limits.
struct StepSize {
  bool softplus = false;
  double low = 0;
  double high = kInfinity<double>;

  // The step size within the limits. NaN stays NaN.
  template <class T, class Lanes>
  LINATTN_INLINE Lanes limited(Lanes size) const {
    size = size < T(low) ? T(low) - Lanes{} : size;
    return size > T(high) ? T(high) - Lanes{} : size;
  }

  // `grad` where the limits leave `size` as it is, and 0 elsewhere.
  template <class T, class Lanes>
  LINATTN_INLINE Lanes through_limits(Lanes size, Lanes grad) const {
    return size < T(low) || size > T(high) ? Lanes{} : grad;
  }
};

}  // namespace linattn
