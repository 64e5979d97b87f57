// Turns a chunk's sums into its Matrices (sweep/handover.cuh).
#pragma once

#include "cuda/attention/gated/computed/preparation/token_pairs.cuh"
#include "cuda/attention/gated/computed/preparation/triangle_sums.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class MatrixWriter {
  static constexpr bool kForward = kSweep == Sweep::kForward;

 public:
  LINATTN_DEVICE MatrixWriter(const Problem& problem, Matrices<V>& to, InversionScratch* scratch)
      : problem_(problem), to_(to), scratch_(scratch) {}

  // `beta` is that of token lane % 16.
  LINATTN_DEVICE void store(ChunkSums<V> sums, float beta) const {
    Floats(&triangles)[Matrices<V>::kTriangles] = sums.triangles;
    if constexpr (V::kKind == Kind::kDplr) {
      store(kScores, triangles[kScores]);
      store(kSecondScores, triangles[kSecondScores]);
      store(kValueReads, triangles[kValueReads]);
      store_solver(negated(triangles[kSolver]));
    } else {
      float w = 1;
      float n = 1;
      if (problem_.feature_map == FeatureMap::kL2Norm) {
        w = inverse_norm(by_token(sums.squares.queries));
        n = inverse_norm(by_token(sums.squares.keys));
#pragma unroll
        for (Floats& triangle : triangles) triangle = without_overflow(triangle);
      }
      const float read = kForward ? n * n : beta * n * n;
      if (lane_ < kTile) {
        to_.query_reads[lane_] = w;
        to_.key_reads[lane_] = -read;
        to_.key_writes[lane_] = kForward ? beta : 1;
        to_.value_scales[lane_] = kForward ? n : beta * n;
        to_.weights[lane_] = static_cast<float>(problem_.scale);
      }
      const ColumnValues betas =
          kForward && V::kErases ? by_columns(beta) : ColumnValues{{1, 1, 1, 1}};
      store(kScores, times(triangles[kScores], by_pair(w, lane_), betas));
      if constexpr (V::kErases)
        store_solver(times(triangles[kSolver], by_pair(read, lane_), betas));
    }
  }

 private:
  // Moves numbers from the rows of a tile to the lanes, where lane % 16 is the token.
  LINATTN_DEVICE float by_token(const RowValues& rows) const {
    const float sent = lane_ % 2 == 0 ? rows.x[0] : rows.x[1];
    return __shfl_sync(~0U, sent, lane_ % kTile / 2 * 4 + lane_ % 2);
  }

  // And from the lanes to the columns of TriangleSums::total().
  LINATTN_DEVICE ColumnValues by_columns(float own) const {
    const auto of = [&](int n) { return __shfl_sync(~0U, own, lane_ % 4 * 4 + n); };
    return {{of(0), of(1), of(2), of(3)}};
  }

  LINATTN_DEVICE void store(Triangle which, const Floats& triangle) const {
    to_.triangles[which][0].store_blocks(pair_token(lane_), lane_ % 4 * 4,
                                         Split<V::kSweepMatrixTerms>::from(triangle));
  }

  LINATTN_DEVICE void store_solver(const Floats& lower) const {
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const float* x = lower.x + 2 * token;
      reinterpret_cast<ColumnValues*>(scratch_->rows[pair_token(lane_) + token])[lane_ % 4] = {
          {x[0], x[1], x[4], x[5]}};
    }
    store_inverse(to_.triangles[kSolver][0], *scratch_, lane_);
  }

  const Problem& problem_;
  Matrices<V>& to_;
  InversionScratch* scratch_;
  const int lane_ = reread::lane();
};

}  // namespace linattn::cuda::attention::gated
