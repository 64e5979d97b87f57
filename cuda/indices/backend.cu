#include "base/pool_faults.h"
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

LINATTN_DEVICE void fill_with_whole_grid(const Target& to) {
  fill_with_nan(to, {0, to.sizes[0]}, std::int64_t{blockIdx.x} * kThreads + thread_index(),
                std::int64_t{gridDim.x} * kThreads);
}

// It runs as one block.
__global__ void __launch_bounds__(kThreads)
    screen_offsets_kernel(const __grid_constant__ Sequences sequences,
                          const __grid_constant__ Integers slots,
                          const __grid_constant__ Screened screened) {
  int faults = 0;
  for (std::int64_t n = thread_index(); n <= sequences.count; n += kThreads) {
    const std::int64_t offset = sequences.offsets[n];
    const bool rises = n == 0 ? offset == 0 : offset >= sequences.offsets[n - 1];
    if (!rises || offset > sequences.length) faults = 1;
    screened.offsets[n] = offset;
    if (screened.slots != nullptr && n < sequences.count) screened.slots[n] = slots ? slots[n] : n;
  }
  auto* of_warp = reinterpret_cast<int*>(ptx::shared_memory());
  faults = sum_lanes(faults);
  if (lane() == 0) of_warp[warp()] = faults;
  __syncthreads();
  const bool is_wrong = sum_lanes<kWarps>(of_warp[lane() % kWarps]) != 0;
  if (thread_index() == 0) *screened.is_wrong = is_wrong ? 1 : 0;
  if (!is_wrong) return;
  for (std::int64_t n = thread_index(); n <= sequences.count; n += kThreads) {
    screened.offsets[n] = 0;
    if (screened.slots != nullptr && n < sequences.count) screened.slots[n] = kNoRow;
  }
}

__global__ void __launch_bounds__(kThreads)
    spoil_results_kernel(const std::int64_t* is_wrong, const __grid_constant__ Targets results) {
  if (*is_wrong == 0) return;
  for (int i = 0; i < results.count; ++i) fill_with_whole_grid(results.all[i]);
}

// A warp spoils a row that sequence n writes, unless an earlier sequence writes it too. That one is
// then in conflict as well, and its warp does it.
LINATTN_DEVICE void spoil_row(const Step& step, std::int64_t n, std::int64_t row) {
  bool is_taken = row == kNoRow;
  for (std::int64_t other = lane(); other < n; other += kWarp)
    is_taken |= claims_of(step.pool, step.sequences, other).writes(row);
  if (__any_sync(~0U, is_taken)) return;
  for (int i = 0; i < step.state.count; ++i)
    fill_with_nan(step.state.all[i], {row, row + 1}, lane(), kWarp);
}

// A warp for each sequence.
__global__ void __launch_bounds__(kThreads) spoil_step_kernel(const __grid_constant__ Step step) {
  if (step.has_wrong_offsets != nullptr && *step.has_wrong_offsets != 0)
    return fill_with_whole_grid(step.out);
  const Sequences& sequences = step.sequences;
  const std::int64_t n = std::int64_t{blockIdx.x} * kWarps + warp();
  if (n >= sequences.count) return;
  const Claims own = claims_of(step.pool, sequences, n);
  bool is_faulty = own.is_out_of_range || own.writes_twice();
  for (std::int64_t other = lane(); other < sequences.count; other += kWarp)
    is_faulty |= other != n && own.is_disturbed_by(claims_of(step.pool, sequences, other));
  if (!__any_sync(~0U, is_faulty)) return;
  fill_with_nan(step.out, sequences.offsets ? sequences.packed_tokens(n) : Range{n, n + 1}, lane(),
                kWarp);
  spoil_row(step, n, own.written);
  if (!own.writes_twice()) spoil_row(step, n, own.snapshot);
}

}  // namespace

void screen_offsets(const Sequences& sequences, const Integers& slots, const Screened& screened,
                    void* stream) {
  current_device();  // refuses an old one
  launch(screen_offsets_kernel, {1, kThreads, kWarps * sizeof(int)},
         static_cast<cudaStream_t>(stream), sequences, slots, screened);
}

// The grid is small, since all that its blocks normally do is to read `is_wrong`.
void spoil_results(const std::int64_t* is_wrong, const Targets& results, void* stream) {
  constexpr int kBlocks = 8;
  launch(spoil_results_kernel, {kBlocks, kThreads}, static_cast<cudaStream_t>(stream), is_wrong,
         results);
}

// One block runs even without sequences, since their one offset may be wrong.
void spoil_step(const Step& step, void* stream) {
  const auto blocks =
      greater<std::int64_t>(ceil_div<std::int64_t>(step.sequences.count, kWarps), 1);
  launch(spoil_step_kernel, {blocks, kThreads}, static_cast<cudaStream_t>(stream), step);
}

}  // namespace linattn::cuda::indices
