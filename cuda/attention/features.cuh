// The fused feature maps and their derivatives.
#pragma once

#include "cuda/attention/work.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {

// What "l2norm" multiplies a row by, given the sum of its squares.
template <class T>
LINATTN_DEVICE T l2_factor(T squares) {
  return 1 / std::sqrt(squares + T(kL2NormEps));
}

// phi(x), with its row's l2_factor or 1. kRough suits a result that is rounded to 16 bits.
template <bool kRough = false, class T>
LINATTN_DEVICE T feature(FeatureMap map, T x, T factor) {
  if (map == FeatureMap::kRelu) return x < 0 ? 0 : x;
  if (map != FeatureMap::kElu) return x * factor;
  if constexpr (kRough) {
    const float below = ptx::exp2(x * kLog2E);
    return x > 0 ? x + 1 : below;
  } else {
    const T below = std::exp(x);  // outside the condition, or lanes would branch apart
    return x > 0 ? x + 1 : below;
  }
}

// The gradient of x, given y = phi(x) and its gradient. "l2norm" also needs its row's factor and
// `along`, the sum of y * grad.
template <class T>
LINATTN_DEVICE T input_grad(FeatureMap map, T y, T grad, T factor, T along) {
  if (map == FeatureMap::kElu) return y > 1 ? grad : grad * y;
  if (map == FeatureMap::kRelu) return y == 0 ? 0 : grad;
  return map == FeatureMap::kL2Norm ? (grad - y * along) * factor : grad;
}

}  // namespace linattn::cuda::attention
