// Turns a chunk's sums into its Matrices (sweep/handover.cuh).
#pragma once

#include "cuda/attention/gated/computed/pair_products.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated {

// A number for each of a chunk's tokens. Each lane has that of token lane % 16.
struct TokenValues {
  float own;

  LINATTN_DEVICE static TokenValues of_pairs(const RowValues& rows) {
    const float sent = lane() % 2 == 0 ? rows.x[0] : rows.x[1];
    return {__shfl_sync(~0U, sent, lane() % kTile / 2 * 4 + lane() % 2)};
  }

  // For the rows and the columns of TriangleSums::total().
  LINATTN_DEVICE RowValues rows() const { return {{of(pair_token()), of(pair_token() + 1)}}; }
  LINATTN_DEVICE ColumnValues columns() const {
    const int first = lane() % 4 * 4;
    return {{of(first), of(first + 1), of(first + 2), of(first + 3)}};
  }

 private:
  LINATTN_DEVICE float of(int token) const { return __shfl_sync(~0U, own, token); }
};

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
        w = inverse_norm(TokenValues::of_pairs(sums.squares.queries).own);
        n = inverse_norm(TokenValues::of_pairs(sums.squares.keys).own);
#pragma unroll
        for (Floats& triangle : triangles) triangle = without_overflow(triangle);
      }
      const float read = kForward ? n * n : beta * n * n;
      if (lane() < kTile) {
        to_.query_reads[lane()] = w;
        to_.key_reads[lane()] = -read;
        to_.key_writes[lane()] = kForward ? beta : 1;
        to_.value_scales[lane()] = kForward ? n : beta * n;
        to_.weights[lane()] = static_cast<float>(problem_.scale);
      }
      const ColumnValues betas =
          kForward && V::kErases ? TokenValues{beta}.columns() : ColumnValues{{1, 1, 1, 1}};
      store(kScores, times(triangles[kScores], TokenValues{w}.rows(), betas));
      if constexpr (V::kErases)
        store_solver(times(triangles[kSolver], TokenValues{read}.rows(), betas));
    }
  }

 private:
  LINATTN_DEVICE void store(Triangle which, const Floats& triangle) const {
    to_.triangles[which][0].store_blocks(pair_token(), lane() % 4 * 4,
                                         Split<V::kMatrixTerms>::from(triangle));
  }

  LINATTN_DEVICE void store_solver(const Floats& lower) const {
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const float* x = lower.x + 2 * token;
      reinterpret_cast<ColumnValues*>(scratch_->rows[pair_token() + token])[lane() % 4] = {
          {x[0], x[1], x[4], x[5]}};
    }
    store_inverse(to_.triangles[kSolver][0], *scratch_);
  }

  const Problem& problem_;
  Matrices<V>& to_;
  InversionScratch* scratch_;
};

}  // namespace linattn::cuda::attention::gated
