// How the threads share a call. A team takes one group of one row at a time. It is a few lanes of a
// warp for a small group, and a whole block for a large one. A block keeps to one group, so a
// thread meets the same channels in every row.
#pragma once

#include "cuda/norm/pieces.cuh"

namespace linattn::cuda::norm {

inline constexpr int kMostThreads = 512;

struct Teams {
  int pieces;           // in a group; thread i of a team takes i, i + size, and so on
  int size;             // a power of two up to a warp, or whole warps
  int per_block;        // 1 if a team has several warps
  bool holds;           // whether the threads keep their pieces in registers
  std::int64_t blocks;  // of one group, which take turns at the rows
  Row step;             // problem.row(rows_per_turn())

  LINATTN_INLINE int threads() const { return size * per_block; }
  LINATTN_INLINE std::int64_t rows_per_turn() const { return blocks * per_block; }
};

// Gives every thread of a team the totals of its terms. The whole block must call it.
template <class T, int kCount>
class TeamSums {
 public:
  static constexpr int kSharedNumbers = 2 * kCount * kMostThreads / kWarp;

  LINATTN_DEVICE void operator()(int team_size, T (&terms)[kCount]) {
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      if (step >= team_size) return;
#pragma unroll
      for (T& term : terms) term += __shfl_xor_sync(~0U, term, step);
    }
    if (team_size == kWarp) return;
    // Successive sums use different memory, so one barrier is enough.
    half_ ^= 1;
    T* of_warps = reinterpret_cast<T*>(ptx::shared_memory()) + half_ * kSharedNumbers / 2;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (lane() == 0) of_warps[warp() * kCount + n] = terms[n];
    }
    __syncthreads();
    constexpr int kMostWarps = kMostThreads / kWarp;
    const int other = lane() % kMostWarps;
#pragma unroll
    for (int n = 0; n < kCount; ++n)
      terms[n] = sum_lanes<kMostWarps>(other < warp_count() ? of_warps[other * kCount + n] : T(0));
  }

 private:
  int half_ = 0;
};

}  // namespace linattn::cuda::norm
