// A chunk's q, k, a and b as the operands of channel_decay.cuh's levels.
#pragma once

#include "cuda/attention/staged/channel_decay.cuh"
#include "cuda/attention/staged/rules/dplr/format.cuh"

namespace linattn::cuda::attention::staged::dplr {

// 16 channels of a chunk.
template <class V>
struct Inputs {
  using Tiles = typename V::Half[2];
  Tiles q, k, a, b;

  LINATTN_DEVICE void load(const Problem& problem, const Chunk& chunk, LiveRows live, int c) {
    const auto of = [&](const Rows& rows) {
      return tensor_at<V>(rows, chunk.first_row(rows, chunk.keys), problem.key_dim)[c];
    };
    of(problem.query).load(live, q);
    of(problem.key).load(live, k);
    of(problem.low_rank.a).load(live, a);
    of(problem.low_rank.b).load(live, b);
  }
};

// One tile in one level of channel_decay.cuh. There each row either reads or writes, so one operand
// x holds q and k, and another, y, holds a and b.
template <int kReaders, int kWriters>
class LevelTile {
 public:
  LINATTN_DEVICE LevelTile(const Level<kReaders, kWriters>& level, int tile)
      : x_factors(level.reads(tile) ? level.reader_factors : level.writer_factors),
        size_(level.size),
        tile_(tile) {
    Floats before[1] = {x_factors};  // a's decay lacks its own gate
    if (level.reads(tile)) shift_rows<-1>(before, 1);
    y_factors = Floats::of([&](int e) {
      const float reader = (row_of(e) & (size_ - 1)) == 0 ? 1 : before[0][e];
      return reads(e) ? reader : x_factors[e];
    });
  }

  LINATTN_DEVICE bool reads(int e) const {
    return kReaders == kWriters ? (row_of(e) & size_) != 0 : tile_ == kReaders;
  }

  template <class V>
  LINATTN_DEVICE Operand x(const Inputs<V>& in) const {
    return mixed(in.q[tile_], in.k[tile_], x_factors);
  }
  template <class V>
  LINATTN_DEVICE Operand y(const Inputs<V>& in) const {
    return mixed(in.a[tile_], in.b[tile_], y_factors);
  }

  Floats x_factors;
  Floats y_factors;

 private:
  template <class Half>
  LINATTN_DEVICE Operand mixed(const Half& readers, Half rows, const Floats& factors) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) rows.pairs[n] = reads(2 * n) ? readers.pairs[n] : rows.pairs[n];
    return Operand::from(times(rows, factors));
  }

  int size_;
  int tile_;
};

}  // namespace linattn::cuda::attention::staged::dplr
