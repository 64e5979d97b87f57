// out = numerator / (max(|denominator|, floor) + eps), where floor = exp(-m).
//
// The numerator, the denominator and the floor are all true numbers times exp(-m), so only eps
// makes the output depend on m. m's gradient here is that dependence alone; see gates.h.
#pragma once

#include "base/portability.h"

namespace linattn::mlstm {

template <class T>
class Divisor {
 public:
  struct Gradients {
    T denominator, m;
  };

  LINATTN_INLINE Divisor(T denominator, T floor, T eps) : eps_(eps) {
    const T size = magnitude(denominator);
    slope_ = size < floor ? 0 : denominator < 0 ? -1 : 1;
    // The sum keeps a NaN in either.
    inverse_ = 1 / ((size >= floor ? size : size < floor ? floor : size + floor) + eps);
  }

  LINATTN_INLINE T inverse() const { return inverse_; }

  // `product` is the dot product of the numerator and the output's gradient.
  LINATTN_INLINE Gradients gradients(T product) const {
    const T scaled = -product * inverse_;
    return {scaled * (slope_ * inverse_), scaled * (eps_ * inverse_)};
  }

 private:
  T eps_;
  T slope_;  // of the divisor, by the denominator
  T inverse_;
};

}  // namespace linattn::mlstm
