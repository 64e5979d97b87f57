// Where a thread stands in its block, and sums across lanes. Blocks and grids have one dimension.
#pragma once

#include <cmath>

#include "cuda/tiles/ptx.cuh"

#define LINATTN_DEVICE __device__ __forceinline__

namespace linattn::cuda {

inline constexpr int kWarp = 32;

// Of the code that is being compiled, such as 90. Only device code may depend on it.
#ifdef __CUDA_ARCH__
inline constexpr int kComputeCapability = __CUDA_ARCH__ / 10;
#else
inline constexpr int kComputeCapability = 0;
#endif

LINATTN_DEVICE int thread_index() { return ptx::thread_index(); }
LINATTN_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
LINATTN_DEVICE int lane() { return thread_index() % kWarp; }
LINATTN_DEVICE int warp() { return thread_index() / kWarp; }
LINATTN_DEVICE int warp_count() { return thread_count() / kWarp; }

// The compiler works out whatever derives from those numbers once, ahead of a main loop, and holds
// it in registers. Code that runs rarely takes these instead, so that the loop does not spill.
namespace reread {
LINATTN_DEVICE int thread_index() { return ptx::reread_thread_index(); }
LINATTN_DEVICE int lane() { return thread_index() % kWarp; }
LINATTN_DEVICE int warp() { return thread_index() / kWarp; }
LINATTN_DEVICE unsigned block_index() { return ptx::reread_block_index(); }
}  // namespace reread

// warp(), in a form that the compiler knows to be the same in all lanes. Branches on it are
// cheaper.
LINATTN_DEVICE int uniform_warp() { return __shfl_sync(~0U, reread::warp(), 0); }

// Gives each group of kLanes neighbouring lanes its total. The whole warp must call it.
template <int kLanes = kWarp, class T>
LINATTN_DEVICE T sum_lanes(T x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x += __shfl_xor_sync(~0U, x, step);
  return x;
}

// Sums four numbers over each group of four lanes that are kStride apart. The group's n-th lane
// gets the total of x[n].
template <int kStride>
LINATTN_DEVICE float scatter_sums(const float (&x)[4]) {
  const auto trade = [](float first, float second, int step) {
    const bool keeps_second = (lane() & step) != 0;
    return (keeps_second ? second : first) +
           __shfl_xor_sync(~0U, keeps_second ? first : second, step);
  };
  const float low = trade(x[0], x[1], kStride);
  return trade(low, trade(x[2], x[3], kStride), 2 * kStride);
}

// Gives each group of kLanes neighbouring lanes its largest number.
template <int kLanes, class T>
LINATTN_DEVICE T max_lanes(T x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x = std::fmax(x, __shfl_xor_sync(~0U, x, step));
  return x;
}

}  // namespace linattn::cuda
