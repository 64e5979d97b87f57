// sigmoid on vectors.
#pragma once

#include "cpu/tiles/exp.h"

namespace linattn::cpu::LINATTN_ISA {

// to = 1 / (1 + exp(-x)), without an exp that could overflow.
template <class T, int kCount>
LINATTN_INLINE void sigmoid(const Vec<T> (&x)[kCount], Vec<T> (&to)[kCount]) {
  const auto sign = bit_cast<Vec<Bits<T>>>(splat(T(-0.0)));
  each<kCount>(
      [&](int i) LINATTN_LAMBDA { to[i] = bit_cast<Vec<T>>(bit_cast<Vec<Bits<T>>>(x[i]) | sign); });
  exp_nonpositive<T>(to);
  each<kCount>([&](int i)
                   LINATTN_LAMBDA { to[i] = (x[i] < 0 ? to[i] : splat(T(1))) / (1 + to[i]); });
}

}  // namespace linattn::cpu::LINATTN_ISA
