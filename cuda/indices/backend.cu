#include "cuda/indices/backend.h"
#include "cuda/launch.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda::indices {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

// Writes NaN to every `step`-th element of these rows, from the `first`.
LINATTN_DEVICE void fill_with_nan(const Target& to, Range rows, std::int64_t first,
                                  std::int64_t step) {
  const std::int64_t count = rows.size() * to.sizes[1] * to.sizes[2] * to.sizes[3];
  for (std::int64_t i = first; i < count; i += step) {
    std::byte* element = to.data;
    std::int64_t rest = i;
#pragma unroll
    for (int d = Target::kRank - 1; d > 0; --d) {
      element += rest % to.sizes[d] * to.strides[d];
      rest /= to.sizes[d];
    }
    element += (rows.begin + rest) * to.strides[0];
    // With all bits set, a number of any floating dtype is NaN.
    for (int half = 0; half < to.element_bytes / 2; ++half)
      reinterpret_cast<std::uint16_t*>(element)[half] = 0xffff;
  }
}

// It runs as one block.
__global__ void __launch_bounds__(kThreads)
    screen_offsets_kernel(const __grid_constant__ Sequences sequences, std::int64_t* screened) {
  int faults = 0;
  for (std::int64_t n = thread_index(); n <= sequences.count; n += kThreads) {
    const std::int64_t offset = sequences.offsets[n];
    const bool rises = n == 0 ? offset == 0 : offset >= sequences.offsets[n - 1];
    if (!rises || offset > sequences.length) faults = 1;
    screened[n] = offset;
  }
  auto* of_warp = reinterpret_cast<int*>(ptx::shared_memory());
  faults = sum_lanes(faults);
  if (lane() == 0) of_warp[warp()] = faults;
  __syncthreads();
  const bool is_wrong = sum_lanes<kWarps>(of_warp[lane() % kWarps]) != 0;
  if (thread_index() == 0) screened[sequences.count + 1] = is_wrong ? 1 : 0;
  if (!is_wrong) return;
  for (std::int64_t n = thread_index(); n <= sequences.count; n += kThreads) screened[n] = 0;
}

__global__ void __launch_bounds__(kThreads)
    spoil_results_kernel(const std::int64_t* is_wrong, const __grid_constant__ Targets results) {
  if (*is_wrong == 0) return;
  for (int i = 0; i < results.count; ++i) {
    fill_with_nan(results.all[i], {0, results.all[i].sizes[0]},
                  std::int64_t{blockIdx.x} * kThreads + thread_index(),
                  std::int64_t{gridDim.x} * kThreads);
  }
}

// A warp for each sequence.
__global__ void __launch_bounds__(kThreads)
    spoil_rows_kernel(const __grid_constant__ Pool pool, std::int64_t sequences,
                      const __grid_constant__ Target out, const __grid_constant__ Targets state) {
  const std::int64_t sequence = std::int64_t{blockIdx.x} * kWarps + warp();
  if (sequence >= sequences) return;
  const std::int64_t slot = pool.slots[sequence];
  if (slot < 0) return;
  int before = 0;  // other sequences with this slot
  int after = 0;
#pragma unroll 4
  for (std::int64_t other = lane(); other < sequences; other += kWarp) {
    const bool same = pool.slots[other] == slot;
    before += same && other < sequence ? 1 : 0;
    after += same && other > sequence ? 1 : 0;
  }
  before = sum_lanes(before);
  after = sum_lanes(after);
  if (slot < pool.rows && before + after == 0) return;
  fill_with_nan(out, {sequence, sequence + 1}, lane(), kWarp);
  if (slot >= pool.rows || before != 0) return;
  for (int i = 0; i < state.count; ++i)
    fill_with_nan(state.all[i], {slot, slot + 1}, lane(), kWarp);
}

}  // namespace

void screen_offsets(const Sequences& sequences, std::int64_t* screened, void* stream) {
  current_device();  // refuses an old one
  launch(screen_offsets_kernel, {1, kThreads, kWarps * sizeof(int)},
         static_cast<cudaStream_t>(stream), sequences, screened);
}

// The grid is small, since all that its blocks normally do is to read `is_wrong`.
void spoil_results(const std::int64_t* is_wrong, const Targets& results, void* stream) {
  constexpr int kBlocks = 8;
  launch(spoil_results_kernel, {kBlocks, kThreads}, static_cast<cudaStream_t>(stream), is_wrong,
         results);
}

void spoil_rows(const Pool& pool, std::int64_t sequences, const Target& out, const Targets& state,
                void* stream) {
  launch(spoil_rows_kernel, {ceil_div<std::int64_t>(sequences, kWarps), kThreads},
         static_cast<cudaStream_t>(stream), pool, sequences, out, state);
}

}  // namespace linattn::cuda::indices
