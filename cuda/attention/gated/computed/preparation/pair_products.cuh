// The products of a chunk's tokens with each other under a decay per channel, and their operands
// for the products with the state.
//
// Halve the chunk again and again. Any two tokens lie on both sides of exactly one cut, and the
// decay between them is the writer's until that cut times the reader's since. So all products
// across the cuts of one level are one product of decayed tiles. The lowest level lies within a
// lane's pair of tokens. Every factor is the decay over some tokens: nothing is divided, and -inf
// is an ordinary gate.
#pragma once

#include "cuda/attention/gated/computed/preparation/slot.cuh"
#include "cuda/attention/gated/computed/preparation/triangle_sums.cuh"

namespace linattn::cuda::attention::gated {

template <class V>
class PairProducts {
  using enum Feature;
  static constexpr bool kDplr = V::kKind == Kind::kDplr;

 public:
  // Readers are decayed since the start of their block, and writers until its end.
  struct Operands {
    Floats queries;
    Floats readers;
    Floats writers;
    Floats second_writers;
    ColumnValues log2_decays;  // of the block
  };

  LINATTN_DEVICE void add_squares(const ChannelTile& tile) {
    squares_.queries.add_shares(times(tile.queries, tile.queries));
    squares_.keys.add_shares(times(tile.keys, tile.keys));
  }

  // Adds the products over a tile of channels, and returns its operands for the whole chunk.
  LINATTN_DEVICE Operands add(const ChannelTile& tile) {
    Operands x = of_pair(tile);
    add_within_pair(tile, x);
    if constexpr (kDplr) {
#pragma unroll 1  // levels side by side would spill registers
      for (int level = 0; level < kLevels; ++level)
        climb(level, join_logs(level, x.log2_decays), x);
    } else {
      ColumnValues neighbours[kLevels];
#pragma unroll
      for (int level = 0; level < kLevels; ++level)
        neighbours[level] = join_logs(level, x.log2_decays);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) climb(level, neighbours[level], x);
    }
    return x;
  }

  // The same operands without any product, for the delta rule.
  LINATTN_DEVICE static Operands decayed(const ChannelTile& tile) {
    Operands x{tile.queries, tile.keys, tile.keys, {}, {}};
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const int first = element_at(0, column);
      const int second = element_at(1, column);
      const float early = tile.log2_decays[first];
      const float late = tile.log2_decays[second];
      const LaneSums pairs = LaneSums::of<4>(early + late);
      const auto decay = [&](int e, float since_start, float until_end) {
        x.queries.x[e] *= since_start;
        x.readers.x[e] *= since_start;
        x.writers.x[e] *= until_end;
      };
      decay(first, ptx::exp2(pairs.before + early), ptx::exp2(pairs.after + late));
      decay(second, ptx::exp2(pairs.before + (early + late)), ptx::exp2(pairs.after));
      x.log2_decays.x[column] = pairs.total;
    }
    return x;
  }

  // As tile n of a group.
  LINATTN_DEVICE void store(const Operands& x, Slot<V>& to, int group, int n) const {
    to.template store<kQueries>(group, n, right<V::kInputTerms>(x.queries));
    to.template store<kWriters>(group, n, right<V::kValueTerms>(x.writers));
    if constexpr (V::kErases) to.template store<kReaders>(group, n, right<2>(x.readers));
    if constexpr (kDplr) to.template store<kSecondWriters>(group, n, right<2>(x.second_writers));
    to.store_decays(group, n, x.log2_decays);
  }

  LINATTN_DEVICE ChunkSums<V> totals() const {
    const int lane = reread::lane();
    ChunkSums<V> sums;
    sums.triangles[kScores] = scores_.total(lane);
    if constexpr (V::kErases) sums.triangles[kSolver] = overlaps_.total(lane);
    if constexpr (kDplr) {
      sums.triangles[kSecondScores] = second_scores_.total(lane);
      sums.triangles[kValueReads] = value_reads_.total(lane);
    } else {
      sums.squares = {squares_.queries.totals(), squares_.keys.totals()};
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

  // Adds the log decays of the block across this level's cut, and returns its decays.
  LINATTN_DEVICE static ColumnValues join_logs(int level, ColumnValues& log2s) {
    ColumnValues decays;
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const float other = __shfl_xor_sync(~0U, log2s.x[column], 4 << level);
      log2s.x[column] += other;
      decays.x[column] = ptx::exp2(other);
    }
    return decays;
  }

  // Adds a level's products and doubles the blocks, given the decays of the block across the cut.
  LINATTN_DEVICE void climb(int level, const ColumnValues& decays, Operands& x) {
    add_level(level, x);
    const bool is_later = (lane() & 4 << level) != 0;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) {
      x.queries.x[e] = is_later ? x.queries[e] * decays[e] : x.queries[e];
      x.readers.x[e] = is_later ? x.readers[e] * decays[e] : x.readers[e];
      x.writers.x[e] = is_later ? x.writers[e] : x.writers[e] * decays[e];
      x.second_writers.x[e] = is_later ? x.second_writers[e] : x.second_writers[e] * decays[e];
    }
  }

  template <int kTerms>
  LINATTN_DEVICE static Split<kTerms> left(const Floats& x) {
    return split_by_product<kTerms, Side::kLeft>(x);
  }
  template <int kTerms>
  LINATTN_DEVICE static Split<kTerms> right(const Floats& x) {
    return split_by_product<kTerms, Side::kRight>(x);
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
    const auto queries = left<V::kInputTerms>(x.queries);
    const auto writers = right<V::kValueTerms>(x.writers);
    scores_.add_level(level, queries, writers.template leading<V::kInputTerms>());
    if constexpr (V::kErases) {
      const auto readers = left<V::kValueTerms>(x.readers);
      if constexpr (kDplr) {
        const auto second = right<V::kValueTerms>(x.second_writers);
        second_scores_.add_level(level, queries, second.template leading<V::kInputTerms>());
        overlaps_.add_level(level, readers, second);
        value_reads_.add_level(level, readers, writers);
      } else {
        overlaps_.add_level(level, readers, writers);
        // The second terms of a repeated key have the same sign, so their product does not cancel.
        if constexpr (V::kSweepMatrixTerms == 3)
          overlaps_.add_level(level, readers.terms[1], writers.terms[1]);
      }
    }
  }

  Squares squares_;  // this lane's shares

  // RWKV-7's four triangles have no registers for each level.
  TriangleSums<true, !kDplr> scores_;
  TriangleSums<false, !kDplr> overlaps_;  // A, or RWKV-7's A_b
  TriangleSums<true, false> second_scores_;
  TriangleSums<false, false> value_reads_;
};

}  // namespace linattn::cuda::attention::gated
