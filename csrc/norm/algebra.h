// The norm's equations, for a number or a vector of them. With f the gate's activation, u = x f,
// and n = u if the gate comes first and x otherwise:
//
//   r = 1 / sqrt(mean(n^2) + eps)      out = u r w
//   m = r^3 mean(dout w u)             dn gains -m n, and du gains r dout w
#pragma once

#include "base/silu.h"

namespace linattn::norm {

// One channel's gate p, with sigmoid(p).
template <class Lanes>
struct Gate {
  Lanes p, sigmoid;

  LINATTN_INLINE Lanes factor(bool silu) const { return silu ? p * sigmoid : sigmoid; }
  LINATTN_INLINE Lanes slope(bool silu) const {
    return silu ? silu_slope(p, sigmoid) : sigmoid * (1 - sigmoid);
  }
};

// r and m of one group.
template <class T>
struct Scales {
  T r, m;

  // From r and mean(dout w u). r^3 alone could overflow.
  LINATTN_INLINE static Scales of(T r, T mean_product) { return {r, r * mean_product * r * r}; }
};

template <class Lanes>
struct ChannelGradients {
  Lanes x, factor, weight;
};

template <class Lanes, class T>
LINATTN_INLINE ChannelGradients<Lanes> channel_gradients(Lanes x, Lanes factor, Lanes weight,
                                                         Lanes grad_out, Scales<T> scales,
                                                         bool gate_first) {
  const Lanes u = x * factor;
  const Lanes scaled = grad_out * scales.r;
  const Lanes du = scaled * weight - u * (gate_first ? scales.m : T(0));
  return {du * factor - x * (gate_first ? T(0) : scales.m), du * x, scaled * u};
}

}  // namespace linattn::norm
