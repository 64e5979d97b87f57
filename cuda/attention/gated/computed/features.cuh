// Queries or keys, a tile of channels at a time, through the feature map.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

// kTiles tiles of tokens, from `first_row` on. It is null if the problem lacks the tensor, and then
// no row may be live.
template <DType kDType, int kTiles>
class Features {
  using Tensor = RowTiles<kDType, kTiles>;
  using Inputs = Halves<kDType>[kTiles];

 public:
  LINATTN_DEVICE Features(const Problem& problem, const Rows& rows, std::byte* first_row,
                          LiveRows live)
      : map_(problem.feature_map),
        tensor_(rows, first_row, problem.key_dim, Tensor::are_aligned(rows, problem.key_dim)),
        live_(live) {}

  // Well before get(), to hide its latency.
  LINATTN_DEVICE void load(int channels, Inputs& to) const { tensor_[channels].load(live_, to); }

  // phi, without "l2norm"'s factor. It is 0 where there is no input.
  LINATTN_DEVICE void get(int channels, const Inputs& inputs, Floats (&to)[kTiles]) const {
    const auto through = [&](FeatureMap known) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        to[i] = Floats::of([&](int e) {
          const bool exists =
              known != FeatureMap::kElu || (live_.has(i, e) && tensor_[channels].has_column(e));
          return exists ? feature<true>(known, inputs[i][e], 1.0F) : 0;
        });
      }
    };
    if (map_ == FeatureMap::kElu) return through(FeatureMap::kElu);
    if (map_ == FeatureMap::kRelu) return through(FeatureMap::kRelu);
    through(FeatureMap::kIdentity);
  }

 private:
  FeatureMap map_;
  Tensor tensor_;
  LiveRows live_;
};

// This lane's share of the sums of a * b along each row.
LINATTN_DEVICE void add_row_dots(RowValues& shares, const Floats& a, const Floats& b) {
#pragma unroll
  for (int e = 0; e < kPerLane; ++e) shares.x[e / 2 % 2] += a[e] * b[e];
}

LINATTN_DEVICE RowValues row_totals(const RowValues& shares) {
  return {{sum_lanes<4>(shares.x[0]), sum_lanes<4>(shares.x[1])}};
}

}  // namespace linattn::cuda::attention::gated
