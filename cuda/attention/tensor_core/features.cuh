// The feature maps on a thread's vector of eight columns.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/tiles/shared_tiles.cuh"

namespace linattn::cuda::attention {

// phi of one vector. For "l2norm" the whole warp must call these.
template <class S>
struct VectorFeatures {
  Floats y;
  float factor;

  template <DType kDType>
  LINATTN_DEVICE static VectorFeatures of(FeatureMap map, const Halves<kDType>& x) {
    const auto through = [&](FeatureMap known, float factor) {
      return VectorFeatures{Floats::of([&](int e) { return feature<true>(known, x[e], factor); }),
                            factor};
    };
    if (map == FeatureMap::kElu) return through(FeatureMap::kElu, 1);
    if (map == FeatureMap::kRelu) return through(FeatureMap::kRelu, 1);
    return through(FeatureMap::kIdentity,
                   map == FeatureMap::kL2Norm ? l2_factor(S::sum_row(dot(x, x))) : 1);
  }

  // The gradient of x, given that of y.
  LINATTN_DEVICE Floats backward(FeatureMap map, const Floats& grad) const {
    const auto through = [&](FeatureMap known, float along) {
      return Floats::of([&](int e) { return input_grad(known, y[e], grad[e], factor, along); });
    };
    if (map == FeatureMap::kElu) return through(FeatureMap::kElu, 0);
    if (map == FeatureMap::kRelu) return through(FeatureMap::kRelu, 0);
    return map == FeatureMap::kIdentity ? grad
                                        : through(FeatureMap::kL2Norm, S::sum_row(dot(y, grad)));
  }
};

}  // namespace linattn::cuda::attention
