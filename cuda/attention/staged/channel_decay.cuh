// A decay per channel, for 16 channels of a chunk of two tiles.
//
// Halve the chunk again and again. Each pair of tokens lies on both sides of exactly one cut, and
// its decay is the writer's until that cut times the reader's since. So the pairs across all cuts
// of one level are an ordinary product of decayed operands. Every factor is a product of gates:
// none is above 1, nothing is divided, and -inf is an ordinary gate.
#pragma once

#include "cuda/attention/staged/token_decay.cuh"

namespace linattn::cuda::attention::staged {

// The pairs across the cuts between blocks of `size` tokens, for one tile of readers and of
// writers.
template <int kReaders, int kWriters>
struct Level {
  int size;
  const Floats& reader_factors;
  const Floats& writer_factors;

  LINATTN_DEVICE static constexpr bool reads(int tile) { return tile == kReaders; }
  LINATTN_DEVICE static constexpr bool writes(int tile) { return tile == kWriters; }
  LINATTN_DEVICE static constexpr bool has(int i, int j) { return reads(i) && writes(j); }

  LINATTN_DEVICE Floats decayed(int tile, const Floats& x) const {
    return times(x, reads(tile) ? reader_factors : writer_factors);
  }

  // Whether element e of a tile of pairs, or of its transpose, is of this level.
  LINATTN_DEVICE bool owns(int e) const {
    return kReaders != kWriters || ((row_of(e) ^ column_of(e)) & -size) == size;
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
  LINATTN_DEVICE ChannelGates(const Problem& problem, std::byte* first_row, LiveRows live)
      : problem_(problem), first_row_(first_row), live_(live) {}

  LINATTN_DEVICE void load(int channels, typename V::Tiles& logs) const {
    if (problem_.log_decay.dtype == DType::kFloat32)
      return load<RowTiles<DType::kFloat32, V::kTiles>>(channels, logs);
    typename V::Half halves[V::kTiles];
    load<typename V::Tensor>(channels, halves);
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) logs[i] = times(halves[i]);
  }

 private:
  template <class Tensor>
  LINATTN_DEVICE void load(int channels, typename Tensor::Tile (&to)[V::kTiles]) const {
    const Gates& gates = problem_.log_decay;
    const Tensor tensor(gates.rows, first_row_, gates.width,
                        Tensor::are_aligned(gates.rows, gates.width));
    tensor[channels].load(live_, to);
  }

  const Problem& problem_;
  std::byte* first_row_;
  LiveRows live_;
};

class ChannelDecay {
 public:
  LINATTN_DEVICE explicit ChannelDecay(const Floats (&logs)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      since_start[i] = Floats::of([&](int e) { return ptx::exp2(logs[i][e] * kLog2E); });
      until_end[i] = Floats::of([](int) { return 1.0F; });
    }
  }

  // The chunk's decay. A product of the gates would round a weak one the same way at every token.
  LINATTN_DEVICE static ColumnValues total(const Floats (&logs)[2]) {
    ColumnValues sums = ColumnValues::sums([&](int e) { return logs[0][e] + logs[1][e]; });
#pragma unroll
    for (float& x : sums.x) x = chunk_decay(x * kLog2E);
    return sums;
  }

  // Calls visit(level) for each, from blocks of one token up to the whole chunk.
  template <class Visit>
  LINATTN_DEVICE void for_each_level(Visit visit) {
    for_each_level_within<0>(visit);
    for_each_level_within<1>(visit);
    visit(Level<1, 0>{kTile, since_start[1], until_end[0]});
    const Floats first = whole(0);
    until_end[0] = times(until_end[0], whole(1));
    since_start[1] = times(since_start[1], first);
  }

  // Of each token's block, which after for_each_level() is the chunk. A token's own gate counts
  // since the start.
  Floats since_start[2];
  Floats until_end[2];

 private:
  LINATTN_DEVICE Floats whole(int tile) const { return times(since_start[tile], until_end[tile]); }

  template <int kAt, class Visit>
  LINATTN_DEVICE void for_each_level_within(Visit visit) {
#pragma unroll 1  // levels side by side would spill registers
    for (int size = 1; size < kTile; size *= 2) {
      const auto reads = [&](int e) { return (row_of(e) & size) != 0; };
      const Floats factors =
          Floats::of([&](int e) { return reads(e) ? since_start[kAt][e] : until_end[kAt][e]; });
      visit(Level<kAt, kAt>{size, factors, factors});
      const Floats own = whole(kAt);
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        const float neighbour =
            __shfl_xor_sync(~0U, size == 8 ? own[e ^ 2] : own[e], 4 * size % kWarp);
        if (reads(e)) since_start[kAt].x[e] *= neighbour;
        if (!reads(e)) until_end[kAt].x[e] *= neighbour;
      }
    }
  }
};

}  // namespace linattn::cuda::attention::staged
