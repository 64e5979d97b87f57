// Keeps elu features that are too small for float16.
//
// Below kLeastInput, exp(x) is no normal float16. A Stage then holds x itself, the feature's log,
// which its sign tells from a feature. A chunk that has such logs takes a slower copy of the
// products, in which features enter as tf32. Other chunks do not pay for that.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/roles.cuh"
#include "cuda/tiles/fragments.cuh"

namespace linattn::cuda::attention {

inline constexpr float kLeastInput = -9.7F;

// A tile or a vector of a Stage, as an operand. kLogs says whether the chunk may hold logs.
template <bool kLogs, Input kInput, DType kDType>
LINATTN_DEVICE auto expanded(const Halves<kDType>& held) {
  if constexpr (kLogs && has_features(kInput)) {
    return Tf32s::from(Floats::of([&](int e) {
      const float from_log = feature<true>(FeatureMap::kElu, held[e], 1.0F);
      return held[e] < 0 ? from_log : held[e];
    }));
  } else {
    return held;
  }
}

// sum += a b^T, for two tiles of features that may hold logs. The logs' share is a product of its
// own, so that a pair of tokens without any gets the same bits as in a chunk without any.
template <DType kDType>
LINATTN_DEVICE void add_product_with_logs(Floats& sum, const Halves<kDType>& a,
                                          const Halves<kDType>& b) {
  const auto large = [](const Halves<kDType>& held) {
    return Halves<kDType>::from(Floats::of([&](int e) { return held[e] < 0 ? 0 : held[e]; }));
  };
  const auto small = [](const Halves<kDType>& held) {
    const Tf32s all = expanded<true, Input::kKey>(held);
    return Tf32s::roughly(Floats::of([&](int e) { return held[e] < 0 ? all[e] : 0; }));
  };
  add_product(sum, large(a), large(b));
  add_product(sum, Tf32s::from(large(a)), small(b));
  add_product(sum, small(a), expanded<true, Input::kKey>(b));
}

}  // namespace linattn::cuda::attention
