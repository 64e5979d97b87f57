// The step: sequences of a few tokens go token by token, on states that stay in registers.
#include "attention/stepping.h"
#include "cuda/attention/step/sweep.cuh"

namespace linattn::cuda::attention {
namespace {

using namespace stepping;

// Whether the kernel also writes the zeros past the last packed sequence. It takes them for one
// more sequence, which is skipped.
LINATTN_INLINE bool clears_tail(const Problem& problem) {
  return problem.offsets && !may_chunk(problem);
}

template <class T>
LINATTN_DEVICE void clear_outputs(const Problem& problem, std::int64_t batch, int head,
                                  Range positions, int left, int right) {
#pragma unroll 1
  for (std::int64_t t = positions.begin + warp(); t < positions.end; t += warp_count()) {
#pragma unroll 1
    for (int v = left + lane(); v < right; v += kWarp)
      store_element(problem.dtype, problem.out.at(batch, head, t), v, T(0));
  }
}

// A block takes some bands of one state. It sweeps them for each output head that shares the state,
// and only the last of those stores it.
template <class T, class Rule, bool kValuesFirst>
__global__ void __launch_bounds__(kMostWarps* kWarp, sizeof(T) == 4 ? 2 : 1)
    step_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Shape shape) {
  const int state = shape.blocks.quotient(blockIdx.x);
  const std::int64_t sequence = shape.states.quotient(state);
  const std::int64_t batch = problem.offsets ? 0 : sequence;
  const bool is_tail = sequence == problem.sequences;
  const Range positions =
      is_tail ? problem.key_sequences().packed_tail() : positions_of(problem, sequence);
  const PoolRows rows = is_tail ? PoolRows{} : rows_of(problem, sequence);
  if (!is_stepped(problem, rows)) return;
  const int left = shape.blocks.remainder(blockIdx.x) * shape.band;
  const int right =
      shape.blocks.value() == 1 ? problem.value_dim : lesser(left + shape.band, problem.value_dim);
  const int last_head = (shape.states.remainder(state) + 1) * problem.value.sharing - 1;
  const int heads = problem.pool.needs_outputs() ? problem.value.sharing : 1;
#pragma unroll 1
  for (int head = last_head - heads + 1; head <= last_head; ++head) {
    if (rows.is_skipped) {
      if (problem.pool.needs_outputs())
        clear_outputs<T>(problem, batch, head, positions, left, right);
      continue;
    }
    PoolRows own = rows;
    if (head != last_head) own.written = own.snapshot = kNoRow;
#pragma unroll 1
    for (int column = left; column < right; column += shape.band)
      stepping::Sweep<T, Rule, kValuesFirst>(problem, shape, batch, head, column)
          .run(positions.begin, own);
  }
}

template <class T>
void launch_as(const Problem& problem, cudaStream_t stream) {
  const std::int64_t sequences = problem.sequences + (clears_tail(problem) ? 1 : 0);
  const std::int64_t states = sequences * (problem.heads / problem.value.sharing);
  with_rule(problem, [&]<class Chosen>(Chosen) {
    using Rule = std::conditional_t<Chosen::kErases, Chosen, AdditiveRule>;  // also for Mamba-2
    const Shape shape = shape_of<T, Rule>(problem);
    const std::size_t shared_bytes = shape.round * shape.token_bytes + shape.rows * sizeof(T);
    launch(problem.values_first ? step_kernel<T, Rule, true> : step_kernel<T, Rule, false>,
           {states * shape.blocks.value(), shape.depth * shape.width.value() * kWarp, shared_bytes},
           stream, problem, shape);
  });
}

}  // namespace

void launch_step(const Problem& problem, cudaStream_t stream) {
  (problem.dtype == DType::kFloat64 ? launch_as<double> : launch_as<float>)(problem, stream);
}

}  // namespace linattn::cuda::attention
