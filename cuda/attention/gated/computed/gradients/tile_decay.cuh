// The decays within one tile, whose rows are channels and whose columns are quads of tokens.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"

namespace linattn::cuda::attention::gated::gradients {

// Each decay is the exp of a sum of gates. No gate is subtracted, so -inf is an ordinary one.
class TileDecay {
 public:
  LINATTN_DEVICE explicit TileDecay(const Floats& logs)
      : logs_(times(logs, RowValues::all(kLog2E))) {
#pragma unroll
    for (int half = 0; half < 2; ++half) quads_[half] = LaneSums::of<1, 4>(quad_total(half));
  }

  // A token's own gate counts since the start.
  LINATTN_DEVICE Floats since_start() const {
    return exp2(since({{quads_[0].before, quads_[1].before}}));
  }
  LINATTN_DEVICE Floats until_end() const {
    return exp2(until({{quads_[0].after, quads_[1].after}}));
  }
  LINATTN_DEVICE RowValues whole() const {
    return {{ptx::exp2(quads_[0].total), ptx::exp2(quads_[1].total)}};
  }
  LINATTN_DEVICE RowValues inverse_of_whole() const {
    return {{ptx::exp2(-quads_[0].total), ptx::exp2(-quads_[1].total)}};
  }
  LINATTN_DEVICE Floats of_each_token() const { return exp2(logs_); }

  // Whether all of these factors leave float32 half of its range. A pair's decay is then its
  // reader's since_start() times its writer's until_end(), over whole().
  LINATTN_DEVICE bool is_mild() const {
    float sizes[2] = {};
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) sizes[e / 2 % 2] += std::fabs(logs_[e]);
    return __all_sync(~0U, sum_lanes<4>(std::fmax(sizes[0], sizes[1])) <= 64) != 0;
  }

  // For blocks of one or two quads: since the start of its block if this lane's is an odd one, and
  // otherwise until its end.
  LINATTN_DEVICE Floats to_cut(int quads) const {
    const bool reads = (lane() & quads) != 0;
    RowValues beyond;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float neighbour = __shfl_xor_sync(~0U, quad_total(half), 1);
      beyond.x[half] = quads == 2 && reads == (lane() % 2 == 1) ? neighbour : 0;
    }
    const Floats readers = since(beyond);
    const Floats writers = until(beyond);
    return exp2(Floats::of([&](int e) { return reads ? readers[e] : writers[e]; }));
  }

 private:
  LINATTN_DEVICE static Floats exp2(const Floats& x) {
    return Floats::of([&](int e) { return ptx::exp2(x[e]); });
  }

  LINATTN_DEVICE float quad_total(int half) const {
    return (logs_[element(half, 0)] + logs_[element(half, 1)]) +
           (logs_[element(half, 2)] + logs_[element(half, 3)]);
  }

  LINATTN_DEVICE Floats since(RowValues sums) const {
    Floats each;
#pragma unroll
    for (int n = 0; n < kPerLane; ++n) {
      const int e = element(n % 2, n / 2);
      each.x[e] = sums.x[n % 2] += logs_[e];
    }
    return each;
  }

  LINATTN_DEVICE Floats until(RowValues sums) const {
    Floats each;
#pragma unroll
    for (int n = kPerLane - 1; n >= 0; --n) {
      const int e = element(n % 2, n / 2);
      each.x[e] = sums.x[n % 2];
      sums.x[n % 2] += logs_[e];
    }
    return each;
  }

  Floats logs_;  // to base 2
  LaneSums quads_[2];
};

}  // namespace linattn::cuda::attention::gated::gradients
