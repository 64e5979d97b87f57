// The fused feature maps and their derivatives, a row at a time.
#pragma once

#include "cpu/attention/kernels.h"
#include "cpu/tiles/exp.h"
#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// Not elu(x) + 1, which rounds exp(x) away long before it underflows.
template <class T, int kCount>
LINATTN_INLINE void elu_plus_one(Vec<T> (&x)[kCount]) {
  Vec<T> below[kCount];
  LINATTN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const auto bits = bit_cast<Vec<Bits<T>>>(x[i]);
    x[i] = at_least(x[i], T(0));
    below[i] = bit_cast<Vec<T>>(bits ^ bit_cast<Vec<Bits<T>>>(x[i]));
  }
  exp_nonpositive<T>(below);
  LINATTN_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] += below[i];
}

template <class T>
LINATTN_INLINE void scale_row(T* row, int width, T factor) {
  for (int c = 0; c < width; c += kLanes<T>) store(row + c, load(row + c) * factor);
}

template <class T>
LINATTN_INLINE T l2norm_factor(T sum_of_squares) {
  return T(1 / __builtin_sqrt(sum_of_squares + kL2NormEps));
}

// features = phi(input)
template <class T, class Stored>
LINATTN_INLINE void read_features(FeatureMap map, const Stored* input, int width, T* features) {
  if (map == FeatureMap::kElu) {
    map_row<4>(input, width, features, [](auto& x) LINATTN_LAMBDA { elu_plus_one<T>(x); });
  } else if (map == FeatureMap::kRelu) {
    read_row(input, width, features,
             [](Vec<T> x, int) LINATTN_LAMBDA { return at_least(x, T(0)); });
  } else {
    read_row(input, width, features, [](Vec<T> x, int) LINATTN_LAMBDA { return x; });
  }
  if (map == FeatureMap::kL2Norm)
    scale_row(features, width, l2norm_factor(dot(features, features, width)));
}

// Writes the gradient of the input, given that of the features.
template <class T, class Stored>
LINATTN_INLINE void write_input_grad(FeatureMap map, const T* features, T factor, const T* grad,
                                     int width, Stored* to) {
  if (map == FeatureMap::kElu) {
    write_row<T>(to, width, [=](int c) LINATTN_LAMBDA {
      const Vec<T> y = load(features + c);
      return load(grad + c) * (y > 1 ? splat(T(1)) : y);
    });
  } else if (map == FeatureMap::kRelu) {
    write_row<T>(to, width, [=](int c) LINATTN_LAMBDA {
      const Vec<T> passed = load(grad + c);
      return load(features + c) == 0 ? Vec<T>{} : passed;
    });
  } else if (map == FeatureMap::kL2Norm) {
    const T along = dot(features, grad, width);
    write_row<T>(to, width, [=](int c) LINATTN_LAMBDA {
      return (load(grad + c) - load(features + c) * along) * factor;
    });
  } else {
    write_row<T>(to, width, [=](int c) LINATTN_LAMBDA { return load(grad + c); });
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
