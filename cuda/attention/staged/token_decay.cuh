// A decay per token, or none, within a chunk.
//
// The decay between two tokens comes from the difference of two running sums of the gates. That is
// exact for their high parts, which are multiples of 2^-8, and the low parts stay small. A gate
// that underflows counts as one that just does, so -inf is an ordinary gate.
#pragma once

#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

// A whole chunk's decay. A weak one meets the state thousands of times, and exp2 would be off in
// the same direction each time.
LINATTN_DEVICE float chunk_decay(float log2) {
  const float log = log2 * (1 / kLog2E);
  return magnitude(log) < 0x1p-8F ? 1 + log * (1 + log / 2) : ptx::exp2(log2);
}

template <int kChunk>
class TokenDecay {
  static constexpr int kPerLaneTokens = kChunk / kWarp;

 public:
  // By one warp. Without gates `per_token`, nothing decays.
  LINATTN_DEVICE TokenDecay(const Problem& problem, const Chunk& chunk, bool per_token) {
    const auto gates = problem.log_decay_of<float>(chunk.batch, chunk.head);
#pragma unroll
    for (int n = 0; n < kPerLaneTokens; ++n) {
      const int row = n * kWarp + lane();
      const bool exists = per_token && row < chunk.keys.count;
      logs_[n] = exists ? gates(chunk.keys.first + row) : 0;
      ignored_[n] = exists && problem.mask.ignores(chunk.batch, chunk.keys.first + row);
    }
  }

  // Fills in the scalars that depend on the gates, given the norms. It returns the chunk's decay.
  LINATTN_DEVICE float publish(Scalars<kChunk>& to) const {
    constexpr float kLowest = -200;
    constexpr float kRounder = 0x1.8p15F;
    float high[kPerLaneTokens];
    float low[kPerLaneTokens];
    float all_high = 0;
    float all_low = 0;
#pragma unroll
    for (int n = 0; n < kPerLaneTokens; ++n) {
      const float log = greater(logs_[n] * kLog2E, kLowest);
      const float own_high = (log + kRounder) - kRounder;
      const LaneSums highs = LaneSums::of(own_high);
      const LaneSums lows = LaneSums::of(log - own_high);
      high[n] = all_high + highs.before + own_high;
      low[n] = all_low + lows.before + (log - own_high);
      all_high += highs.total;
      all_low += lows.total;
    }
#pragma unroll
    for (int n = 0; n < kPerLaneTokens; ++n) {
      const int row = n * kWarp + lane();
      const float since_start = ptx::exp2(high[n] + low[n]);
      to.query_reads[row] = to.query_norm[row] * since_start;
      to.key_reads[row] = to.key_norm[row] * since_start;
      to.key_writes[row] = to.key_norm[row] * ptx::exp2((all_high - high[n]) + (all_low - low[n]));
      to.log_high[row] = high[n];
      to.log_low[row] = low[n];
      to.gate_has_grad[row] = ignored_[n] || logs_[n] < kLowestLog<float> ? 0 : 1;
    }
    return chunk_decay(all_high + all_low);
  }

 private:
  float logs_[kPerLaneTokens];
  bool ignored_[kPerLaneTokens];
};

// The tile of readers i and writers j, times the decay between them and the writers' norms. It is 0
// where the writer is `gap` or more tokens after the reader.
template <class V>
LINATTN_DEVICE Floats weigh_pairs(const Floats& pairs, const typename V::TokenScalars& scalars,
                                  int i, int j, int gap) {
  Floats weighed = times(pairs, ColumnValues::load(scalars.key_norm + j * kTile));
  if constexpr (!V::kPerChannel) {
    const auto reader_high = RowValues::load(scalars.log_high + i * kTile);
    const auto reader_low = RowValues::load(scalars.log_low + i * kTile);
    const auto writer_high = ColumnValues::load(scalars.log_high + j * kTile);
    const auto writer_low = ColumnValues::load(scalars.log_low + j * kTile);
    weighed = Floats::of([&](int e) {
      return weighed[e] *
             ptx::exp2((reader_high[e] - writer_high[e]) + (reader_low[e] - writer_low[e]));
    });
  }
  return Floats::of(
      [&](int e) { return i == j && column_of(e) >= row_of(e) + gap ? 0 : weighed[e]; });
}

// All pairs of a chunk are one level; see channel_decay.cuh.
struct AllPairs {
  LINATTN_DEVICE static constexpr bool reads(int /*tile*/) { return true; }
  LINATTN_DEVICE static constexpr bool writes(int /*tile*/) { return true; }
  LINATTN_DEVICE static constexpr bool has(int i, int j) { return j <= i; }
  LINATTN_DEVICE static Floats decayed(int /*tile*/, const Floats& x) { return x; }

  template <class Tile>
  LINATTN_DEVICE static Tile own_pairs(const Tile& pairs) {
    return pairs;
  }

  template <class Readers, class Writers>
  LINATTN_DEVICE static void add_pairs(Floats& sum, const Readers& readers,
                                       const Writers& writers) {
    add_product(sum, readers, writers);
  }
};

}  // namespace linattn::cuda::attention::staged
