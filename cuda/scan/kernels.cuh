// A kernel for each pass. Each recurrence has a file that compiles them.
#pragma once

#include "cuda/launch.h"
#include "cuda/scan/band.cuh"
#include "scan/carry.h"

namespace linattn::cuda::scan {

// On one multiprocessor. A pass that rebuilds a chunk's states needs all the registers it can get.
template <template <class> class Recurrence, class T>
constexpr int blocks_to_fit(Pass pass) {
  const bool rebuilds = pass == Pass::kBackward || (pass == Pass::kSummarizeGradient &&
                                                    Recurrence<Column<T, 1>>::kGradientNeedsStates);
  return rebuilds || sizeof(T) == 8 ? 1 : 4;
}

// Whether the forward pass launches step_kernel, which spends no whole chunk on a single token.
LINATTN_INLINE bool has_steps(const Problem& problem) {
  if (problem.is_invariant) return false;
  return problem.sequences.offsets ? problem.is_in_place() : problem.sequences.length == 1;
}

// Whether that kernel then takes this sequence of `length` tokens.
LINATTN_INLINE bool is_stepped(const PoolRows& rows, std::int64_t length) {
  return length == 1 && (rows.is_skipped || (rows.tokens == 1 && rows.snapshot == kNoRow));
}

LINATTN_INLINE bool has_only_steps(const Problem& problem) {
  const Pool& pool = problem.pool;
  return has_steps(problem) && !problem.sequences.offsets && !pool.snapshot_slots && !pool.accepted;
}

// Neighbouring blocks have neighbouring bands of one walk.
template <template <class> class Recurrence, class T, Pass kPass>
__global__ void __launch_bounds__(width_for(sizeof(T)), blocks_to_fit<Recurrence, T>(kPass))
    sweep_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  constexpr int kChunk = chunk_for(sizeof(T));
  const unsigned walk = blockIdx.x / plan.bands;
  const Segment segment = segment_of(problem.sequences, plan.split, walk);
  Band<T, kChunk> band(problem, plan, static_cast<int>(blockIdx.x % plan.bands), walk, segment,
                       kPass);
  Task<Recurrence, Band<T, kChunk>> task(problem, plan, band, walk, segment);
  if constexpr (kPass == Pass::kSummarize) {
    task.summarize();
  } else if constexpr (kPass == Pass::kSummarizeGradient) {
    task.summarize_gradient();
  } else if constexpr (kPass == Pass::kForward) {
    task.clear_margins();
    const std::int64_t length = segment.tokens.size();
    const bool may_be_stepped = segment.count == 1 && has_steps(problem);
    if (!may_be_stepped || !is_stepped(problem.pool.rows_of(segment.sequence, length), length))
      task.forward();
  } else {
    task.clear_margins();
    task.backward();
  }
}

// A block for each sequence and band. So little work would not pay for finding a segment.
template <template <class> class Recurrence, class T>
__global__ void __launch_bounds__(width_for(sizeof(T)), 8)
    step_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  const unsigned n = blockIdx.x / plan.bands;
  const Range tokens = sequence_tokens(problem.sequences, n);
  const PoolRows rows = problem.pool.rows_of(n, 1);
  if (!is_stepped(rows, tokens.size())) return;
  const Segment segment{.sequence = n,
                        .batch = problem.sequences.offsets ? 0 : n,
                        .count = 1,
                        .tokens = {tokens.begin, tokens.begin + 1}};
  Band<T, 1> band(problem, plan, static_cast<int>(blockIdx.x % plan.bands), n, segment,
                  Pass::kForward);
  Task<Recurrence, Band<T, 1>>(problem, plan, band, n, segment).step(rows);
}

// A block for each sequence, cell and band.
template <template <class> class Recurrence, class T, Sweep kSweep>
__global__ void __launch_bounds__(width_for(sizeof(T)))
    carry_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  const auto band = static_cast<int>(blockIdx.x % plan.bands);
  const unsigned rest = blockIdx.x / plan.bands;
  const Segment first = first_segment(problem.sequences, plan.split, rest / problem.cells());
  const Column<T, 1> column(problem, plan, band, 0, Pass::kCarry);
  carry<Recurrence, kSweep>(column, plan, first, band, static_cast<int>(rest % problem.cells()));
}

template <template <class> class Recurrence, class T>
void launch_pass(const Problem& problem, const Plan& plan, Pass pass, cudaStream_t stream) {
  const auto launch_on = [&](std::int64_t walks, int chunk, auto* kernel) {
    const SharedLayout layout(problem, plan.width, chunk, pass == Pass::kBackward);
    launch(kernel, {walks * plan.bands, plan.width, layout.end * sizeof(T)}, stream, problem, plan);
  };
  const auto sweep = [&](auto* kernel) { launch_on(plan.walks, chunk_for(sizeof(T)), kernel); };
  const Grid carries{problem.sequences.count * problem.cells() * plan.bands, plan.width};
  switch (pass) {
    case Pass::kSummarize:
      return sweep(sweep_kernel<Recurrence, T, Pass::kSummarize>);
    case Pass::kCarry:
      return launch(carry_kernel<Recurrence, T, Sweep::kForward>, carries, stream, problem, plan);
    case Pass::kSummarizeGradient:
      return sweep(sweep_kernel<Recurrence, T, Pass::kSummarizeGradient>);
    case Pass::kCarryGradient:
      return launch(carry_kernel<Recurrence, T, Sweep::kReverse>, carries, stream, problem, plan);
    case Pass::kForward:
      if (has_steps(problem)) launch_on(problem.sequences.count, 1, step_kernel<Recurrence, T>);
      if (has_only_steps(problem)) return;
      return sweep(sweep_kernel<Recurrence, T, Pass::kForward>);
    case Pass::kBackward:
      return sweep(sweep_kernel<Recurrence, T, Pass::kBackward>);
  }
}

template <template <class> class Recurrence>
void launch_passes(const Problem& problem, const Plan& plan, void* stream) {
  const auto launch_as = problem.dtype == DType::kFloat64 ? launch_pass<Recurrence, double>
                                                          : launch_pass<Recurrence, float>;
  for_each_pass(problem, plan, [&](Pass pass) {
    launch_as(problem, plan, pass, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace linattn::cuda::scan
