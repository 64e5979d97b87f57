// A decay per channel, for 16 channels of a chunk of two tiles.
//
// Halve the chunk again and again. Each pair of tokens lies on both sides of exactly one cut, and
// its decay is the writer's until that cut times the reader's since. So the pairs across all cuts
// of one level are an ordinary product of decayed operands. Every factor is a product of gates:
// none is above 1, nothing is divided, and -inf is an ordinary gate.
#pragma once

#include "cuda/attention/staged/token_decay.cuh"

namespace linattn::cuda::attention::staged {

// The pairs across the cuts between blocks of `size` tokens, within each tile or between the two.
template <bool kBetweenTiles>
struct Level {
  int size;
  Floats factors[2];

  LINATTN_DEVICE static constexpr bool has(int i, int j) { return i - j == (kBetweenTiles ? 1 : 0); }
  LINATTN_DEVICE Floats decayed(int tile, const Floats& x) const { return times(x, factors[tile]); }

  // Whether element e of a tile of pairs, or of its transpose, is of this level.
  LINATTN_DEVICE bool owns(int e) const {
    return kBetweenTiles || ((row_of(e) ^ column_of(e)) & -size) == size;
  }

  template <int kCount>
  LINATTN_DEVICE Split<kCount> own_pairs(Split<kCount> pairs) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const std::uint32_t mask = (owns(2 * n) ? 0xffff : 0) | (owns(2 * n + 1) ? 0xffff0000 : 0);
#pragma unroll
      for (auto& term : pairs.terms) term.pairs[n] &= mask;
    }
    return pairs;
  }

  // It leaves anything above the diagonal.
  template <class Readers, class Writers>
  LINATTN_DEVICE void add_pairs(Floats& sum, const Readers& readers, const Writers& writers) const {
    Floats all = sum;
    add_product(all, readers, writers);
    sum = Floats::of([&](int e) { return owns(e) ? all[e] : sum[e]; });
  }
};

// Reads the gates, which are in the tokens' dtype or in float32.
template <class V>
class ChannelGates {
 public:
  LINATTN_DEVICE ChannelGates(const Problem& problem, const Chunk& chunk, LiveRows live)
      : problem_(problem), chunk_(chunk), live_(live) {}

  LINATTN_DEVICE void load(int channels, typename V::Tiles& logs) const {
    const Gates& gates = problem_.log_decay;
    if (gates.dtype == DType::kFloat32) {
      RowTiles<DType::kFloat32, V::kTiles>(gates.rows, chunk_.batch, chunk_.head, gates.width)
          .load(chunk_.keys.first, live_, channels, logs);
      return;
    }
    typename V::Half halves[V::kTiles];
    typename V::Tensor(gates.rows, chunk_.batch, chunk_.head, gates.width)
        .load(chunk_.keys.first, live_, channels, halves);
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) logs[i] = times(halves[i]);
  }

 private:
  const Problem& problem_;
  const Chunk& chunk_;
  LiveRows live_;
};

class ChannelDecay {
 public:
  LINATTN_DEVICE explicit ChannelDecay(const Floats (&logs)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      whole_[i] = since_start[i] = Floats::of([&](int e) { return ptx::exp2(logs[i][e] * kLog2E); });
      until_end[i] = Floats::of([](int) { return 1.0F; });
    }
  }

  // The chunk's decay. A product of the gates would round a weak one the same way at every token.
  LINATTN_DEVICE static ColumnValues total(const Floats (&logs)[2]) {
    ColumnValues sums = ColumnValues::sums([&](int e) { return logs[0][e] + logs[1][e]; });
#pragma unroll
    for (float& x : sums.x) x = ptx::exp2(x * kLog2E);
    return sums;
  }

  // Calls visit(level) for each, from blocks of one token up to the whole chunk.
  template <class Visit>
  LINATTN_DEVICE void for_each_level(Visit visit) {
#pragma unroll
    for (int size = 1; size < kTile; size *= 2) {
      const auto reads = [&](int e) { return (row_of(e) & size) != 0; };
      Level<false> level{size, {}};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        level.factors[i] =
            Floats::of([&](int e) { return reads(e) ? since_start[i][e] : until_end[i][e]; });
      }
      visit(level);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Floats neighbour = Floats::of([&](int e) {
          return size == 8 ? whole_[i][e ^ 2] : __shfl_xor_sync(~0U, whole_[i][e], 4 * size);
        });
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) {
          if (reads(e)) since_start[i].x[e] *= neighbour[e];
          if (!reads(e)) until_end[i].x[e] *= neighbour[e];
        }
        whole_[i] = times(whole_[i], neighbour);
      }
    }
    visit(Level<true>{kTile, {until_end[0], since_start[1]}});
    until_end[0] = times(until_end[0], whole_[1]);
    since_start[1] = times(since_start[1], whole_[0]);
  }

  // Of each token's block, which after for_each_level() is the chunk. A token's own gate counts
  // since the start.
  Floats since_start[2];
  Floats until_end[2];

 private:
  Floats whole_[2];
};

}  // namespace linattn::cuda::attention::staged
