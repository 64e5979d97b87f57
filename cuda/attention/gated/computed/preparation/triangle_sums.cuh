// The sums over channels that become a chunk's triangles. pair_products.cuh explains the levels.
#pragma once

#include "cuda/attention/gated/sweep/handover.cuh"

namespace linattn::cuda::attention::gated {

// The levels above the lowest. Level n has its cuts between blocks of 2^n pairs.
inline constexpr int kLevels = 3;

// One triangle's sums over the channels so far.
template <bool kHasDiagonal, bool kKeepsLevelsApart>
class TriangleSums {
 public:
  // `readers` have no decay. The pair's first writer is decayed until the second token reads.
  LINATTN_DEVICE void add_within_pair(const Floats& readers, const Floats& writers,
                                      const Floats& decayed_writers) {
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      if (kHasDiagonal) diagonal_.x[e / 2 % 2] += readers[e] * writers[e];
      if (e / 2 % 2 == 0) across_ += readers[e + 2] * decayed_writers[e];
    }
  }

  template <class Readers, class Writers>
  LINATTN_DEVICE void add_level(int level, const Readers& readers, const Writers& writers) {
    if constexpr (kKeepsLevelsApart) {
      add_product(levels_[level], readers, writers);
    } else {
      Floats all = levels_[0];
      add_product(all, readers, writers);
      levels_[0] =
          Floats::of([&](int e) { return is_of(level, e, lane()) ? all[e] : levels_[0][e]; });
    }
  }

  // The triangle, with zeros above it. A lane has its pair's rows, and as columns the four tokens
  // from 4 (lane % 4) on.
  LINATTN_DEVICE Floats total(int lane) const {
    const float across = sum_lanes<4>(across_);
    const RowValues diagonal = kHasDiagonal ? diagonal_.totals() : RowValues{};
    return Floats::of([&](int e) {
      const int reader = e / 2 % 2;
      const int writer = e % 2;
      const int from = e / 4 + 2 * reader + 4 * writer;  // a product has the even tokens first
      const float within = writer == reader ? diagonal[e] : writer < reader ? across : 0;
      float sum = lane / 4 == lane % 4 * 2 + from % 2 ? within : 0;
#pragma unroll
      for (int level = 0; level < kLevels; ++level)
        sum = is_of(level, from, lane) ? levels_[kKeepsLevelsApart ? level : 0][from] : sum;
      return sum;
    });
  }

 private:
  // Whether element e of a product belongs to this level. The others mean nothing.
  LINATTN_DEVICE static bool is_of(int level, int e, int lane) {
    const int reading_pair = lane / 4;
    const int writing_pair = lane % 4 * 2 + e % 2;
    return (reading_pair ^ writing_pair) >> level == 1 && reading_pair > writing_pair;
  }

  Floats levels_[kKeepsLevelsApart ? kLevels : 1] = {};
  RowValues diagonal_ = {};  // this lane's shares
  float across_ = 0;
};

// The sums of squares along each token's row.
struct Squares {
  RowValues queries = {};
  RowValues keys = {};
};

// A chunk's triangles without their scalars, as TriangleSums::total() gives them, and its squares.
template <class V>
struct ChunkSums {
  Floats triangles[Matrices<V>::kTriangles];
  Squares squares;

  LINATTN_DEVICE void operator+=(const ChunkSums& other) {
#pragma unroll
    for (int n = 0; n < Matrices<V>::kTriangles; ++n)
      triangles[n] = plus(triangles[n], other.triangles[n]);
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      squares.queries.x[token] += other.squares.queries.x[token];
      squares.keys.x[token] += other.squares.keys.x[token];
    }
  }
};

}  // namespace linattn::cuda::attention::gated
