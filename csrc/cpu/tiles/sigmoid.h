// sigmoid on vectors.
#pragma once

#include "cpu/tiles/exp.h"

namespace linattn::cpu::LINATTN_ISA {

// to = 1 / (1 + exp(-x)), which is 0 where the exp overflows.
template <class T, int kCount>
LINATTN_INLINE void sigmoid(const Vec<T> (&x)[kCount], Vec<T> (&to)[kCount]) {
  constexpr T kLowest = sizeof(T) == 4 ? -89 : -710;  // exp_of()'s limit, in one instruction
  each<kCount>([&](int i) LINATTN_LAMBDA { to[i] = -at_least(x[i], kLowest); });
  exp_nonpositive<T>(to);
  each<kCount>([&](int i) LINATTN_LAMBDA { to[i] = 1 / (1 + to[i]); });
}

}  // namespace linattn::cpu::LINATTN_ISA
