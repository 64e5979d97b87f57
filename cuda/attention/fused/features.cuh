// The feature maps on a thread's vector of eight columns.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/tiles/shared_tiles.cuh"

namespace linattn::cuda::attention {

// phi of one vector. For "l2norm" the whole warp must call these.
template <class S, FeatureMap kMap>
struct VectorFeatures {
  Floats y;
  float factor;

  template <DType kDType>
  LINATTN_DEVICE static VectorFeatures of(const Halves<kDType>& x) {
    const float factor = kMap == FeatureMap::kL2Norm ? l2_factor(S::sum_row(dot(x, x))) : 1;
    return {Floats::of([&](int e) { return feature<true>(kMap, x[e], factor); }), factor};
  }

  // The gradient of x, given that of y.
  LINATTN_DEVICE Floats backward(const Floats& grad) const {
    const float along = kMap == FeatureMap::kL2Norm ? S::sum_row(dot(y, grad)) : 0;
    return Floats::of([&](int e) { return input_grad(kMap, y[e], grad[e], factor, along); });
  }
};

// Calls visit<map>(), so that the loops inside it have no branches.
template <class Visit>
LINATTN_DEVICE void with_feature_map(FeatureMap map, Visit visit) {
  if (map == FeatureMap::kIdentity) {
    visit.template operator()<FeatureMap::kIdentity>();
  } else if (map == FeatureMap::kElu) {
    visit.template operator()<FeatureMap::kElu>();
  } else if (map == FeatureMap::kRelu) {
    visit.template operator()<FeatureMap::kRelu>();
  } else {
    visit.template operator()<FeatureMap::kL2Norm>();
  }
}

}  // namespace linattn::cuda::attention
