// The products of a chunk's tokens with each other under a decay per channel, and their operands
// for the products with the state.
//
// Halve the chunk again and again. Any two tokens lie on both sides of exactly one cut, and the
// decay between them is the writer's until that cut times the reader's since. So all products
// across the cuts of one level are one product of decayed tiles. The lowest level lies within a
// lane's pair of tokens. Every factor is the decay over some tokens: nothing is divided, and -inf
// is an ordinary gate.
#pragma once

#include "cuda/attention/gated/computed/slot.cuh"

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
      levels_[0] = Floats::of([&](int e) { return is_of(level, e) ? all[e] : levels_[0][e]; });
    }
  }

  // The triangle, with zeros above it. A lane has its pair's rows, and as columns the four tokens
  // from 4 (lane % 4) on.
  LINATTN_DEVICE Floats total() const {
    const float across = sum_lanes<4>(across_);
    const RowValues diagonal =
        kHasDiagonal ? RowValues{{sum_lanes<4>(diagonal_.x[0]), sum_lanes<4>(diagonal_.x[1])}}
                     : RowValues{};
    return Floats::of([&](int e) {
      const int reader = e / 2 % 2;
      const int writer = e % 2;
      const int from = e / 4 + 2 * reader + 4 * writer;
      const float within = writer == reader ? diagonal[e] : writer < reader ? across : 0;
      float sum = row_of(0) == column_of(from % 2) ? within : 0;
#pragma unroll
      for (int level = 0; level < kLevels; ++level)
        sum = is_of(level, from) ? levels_[kKeepsLevelsApart ? level : 0][from] : sum;
      return sum;
    });
  }

 private:
  // Whether element e of a product belongs to this level. The others mean nothing.
  LINATTN_DEVICE static bool is_of(int level, int e) {
    const int reading_pair = row_of(0);
    const int writing_pair = column_of(e % 2);
    return (reading_pair ^ writing_pair) >> level == 1 && reading_pair > writing_pair;
  }

  Floats levels_[kKeepsLevelsApart ? kLevels : 1] = {};
  RowValues diagonal_ = {};  // this lane's shares
  float across_ = 0;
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

template <class V>
class PairProducts {
  using enum Feature;
  static constexpr bool kDplr = V::kKind == Kind::kDplr;

  // Readers are decayed since the start of their block, and writers until its end.
  struct Operands {
    Floats queries;
    Floats readers;
    Floats writers;
    Floats second_writers;
    ColumnValues log2_decays;  // of the block
  };

 public:
  // Takes tile n of a group: adds its products if they are wanted, and stores its operands.
  template <bool kWantsProducts = true>
  LINATTN_DEVICE void add(const ChannelTile& tile, int group, int n, Slot<V>& to) {
    Operands x = of_pair(tile);
    if (kWantsProducts) add_within_pair(tile, x);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      if (kWantsProducts) add_level(level, x);
      join_blocks(level, x);
    }
    to.template store<kQueries>(group, n, x.queries);
    to.template store<kWriters>(group, n, x.writers);
    if constexpr (V::kErases) to.template store<kReaders>(group, n, x.readers);
    if constexpr (kDplr) to.template store<kSecondWriters>(group, n, x.second_writers);
    to.store_decays(group, n, x.log2_decays);
  }

  // `shares` are this lane's.
  LINATTN_DEVICE ChunkSums<V> totals(const Squares& shares) const {
    ChunkSums<V> sums;
    sums.triangles[kScores] = scores_.total();
    if constexpr (V::kErases) sums.triangles[kSolver] = overlaps_.total();
    if constexpr (kDplr) {
      sums.triangles[kSecondScores] = second_scores_.total();
      sums.triangles[kValueReads] = value_reads_.total();
    } else {
      sums.squares.queries.add_sums(
          [&](int e) { return e % 2 + e / 4 == 0 ? shares.queries[e] : -0.0F; });
      sums.squares.keys.add_sums(
          [&](int e) { return e % 2 + e / 4 == 0 ? shares.keys[e] : -0.0F; });
    }
    return sums;
  }

 private:
  // For blocks of two tokens. A token's own gate acts before it reads, but after RWKV-7's a does.
  LINATTN_DEVICE static Operands of_pair(const ChannelTile& tile) {
    Operands x{tile.queries, kDplr ? tile.a : tile.keys, tile.keys, kDplr ? tile.b : Floats{}, {}};
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const int first = element_at(0, column);
      const int second = element_at(1, column);
      const float early = ptx::exp2(tile.log2_decays[first]);
      const float late = ptx::exp2(tile.log2_decays[second]);
      x.log2_decays.x[column] = tile.log2_decays[first] + tile.log2_decays[second];
      x.queries.x[first] *= early;
      x.queries.x[second] *= early * late;
      x.readers.x[first] *= kDplr ? 1 : early;
      x.readers.x[second] *= kDplr ? early : early * late;
      x.writers.x[first] *= late;
      x.second_writers.x[first] *= late;
    }
    return x;
  }

  // Doubles the blocks.
  LINATTN_DEVICE static void join_blocks(int level, Operands& x) {
    const int distance = 4 << level;
    const bool is_later = (lane() & distance) != 0;
    ColumnValues before;
    ColumnValues after;
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const float other = __shfl_xor_sync(~0U, x.log2_decays.x[column], distance);
      x.log2_decays.x[column] += other;
      const float decay = ptx::exp2(other);
      before.x[column] = is_later ? decay : 1;
      after.x[column] = is_later ? 1 : decay;
    }
    x.queries = times(x.queries, before);
    x.readers = times(x.readers, before);
    x.writers = times(x.writers, after);
    x.second_writers = times(x.second_writers, after);
  }

  LINATTN_DEVICE void add_within_pair(const ChannelTile& tile, const Operands& x) {
    scores_.add_within_pair(tile.queries, tile.keys, x.writers);
    if constexpr (kDplr) {
      second_scores_.add_within_pair(tile.queries, tile.b, x.second_writers);
      overlaps_.add_within_pair(tile.a, tile.b, tile.b);
      value_reads_.add_within_pair(tile.a, tile.keys, tile.keys);
    } else if constexpr (V::kErases) {
      overlaps_.add_within_pair(tile.keys, tile.keys, x.writers);
    }
  }

  LINATTN_DEVICE void add_level(int level, const Operands& x) {
    const auto queries = split_by_product<V::kInputTerms, Side::kLeft>(x.queries);
    const auto writers = split_by_product<V::kValueTerms, Side::kRight>(x.writers);
    scores_.add_level(level, queries, for_queries(writers));
    if constexpr (V::kErases) {
      const auto readers = split_by_product<V::kValueTerms, Side::kLeft>(x.readers);
      if constexpr (kDplr) {
        const auto second = split_by_product<V::kValueTerms, Side::kRight>(x.second_writers);
        second_scores_.add_level(level, queries, for_queries(second));
        overlaps_.add_level(level, readers, second);
        value_reads_.add_level(level, readers, writers);
      } else {
        overlaps_.add_level(level, readers, writers);
      }
    }
  }

  // As many of the writers' terms as the queries have.
  LINATTN_DEVICE static Split<V::kInputTerms> for_queries(const Split<V::kValueTerms>& writers) {
    Split<V::kInputTerms> first;
#pragma unroll
    for (int term = 0; term < V::kInputTerms; ++term) first.terms[term] = writers.terms[term];
    return first;
  }

  // RWKV-7's four triangles have no registers for each level.
  TriangleSums<true, !kDplr> scores_;
  TriangleSums<false, !kDplr> overlaps_;  // A, or RWKV-7's A_b
  TriangleSums<true, false> second_scores_;
  TriangleSums<false, false> value_reads_;
};

}  // namespace linattn::cuda::attention::gated
