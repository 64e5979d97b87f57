// out = numerator / (max(|denominator|, floor) + eps), where floor = exp(-m).
#pragma once

#include "base/portability.h"

namespace linattn::mlstm {

template <class T>
class Divisor {
 public:
  struct Gradients {
    T denominator, m;
  };

  LINATTN_INLINE Divisor(T denominator, T floor, T eps) : denominator_(denominator), floor_(floor) {
    const T size = magnitude(denominator);
    // The sum keeps a NaN in either.
    inverse_ = 1 / ((size >= floor ? size : size < floor ? floor : size + floor) + eps);
  }

  LINATTN_INLINE T inverse() const { return inverse_; }

  // `product` is the dot product of the numerator and the output's gradient.
  LINATTN_INLINE Gradients gradients(T product) const {
    if (inverse_ == 0) return {0, 0};  // the floor may be infinite
    const T scaled = product * inverse_;
    if (magnitude(denominator_) < floor_) return {0, scaled * (inverse_ * floor_)};
    return {scaled * (denominator_ < 0 ? inverse_ : -inverse_), 0};
  }

 private:
  T denominator_, floor_, inverse_;
};

}  // namespace linattn::mlstm
