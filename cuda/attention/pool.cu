// Lays out and fills a PoolWork. The first block lists the swept sequences, and each of the others
// copies one head's state.
#include "cuda/attention/pool.h"

#include "cuda/tiles/warp.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

// Of one head's kv or z in the pool.
struct PartShape {
  int rows;
  int row_bytes;
};

LINATTN_INLINE PartShape shape_of(const Problem& problem, StatePart part) {
  const int size =
      size_of(problem.has_half_pool() ? problem.pool_dtype : state_dtype(problem.dtype));
  if (part == kZ) return {1, problem.key_dim * size};
  return problem.values_first ? PartShape{problem.value_dim, problem.key_dim * size}
                              : PartShape{problem.key_dim, problem.value_dim * size};
}

LINATTN_INLINE int state_heads(const Problem& problem) {
  return problem.heads / problem.value.sharing;
}

// A thread takes every kThreads-th sequence.
LINATTN_DEVICE void list_swept(const Problem& problem, const PoolWork& pool) {
  auto* const counts = reinterpret_cast<int*>(ptx::shared_memory());  // of each warp
  std::int64_t total = 0;
#pragma unroll 1
  for (std::int64_t first = 0; first <= problem.sequences + 1; first += kThreads) {
    const std::int64_t n = first + thread_index();
    const PoolRows rows = n < problem.sequences ? rows_of(problem, n) : PoolRows{};
    const bool is_swept = !is_stepped(problem, rows);
    const std::uint32_t in_warp = __ballot_sync(~0U, is_swept);
    if (lane() == 0) counts[warp()] = __popc(in_warp);
    __syncthreads();
    std::int64_t before = total + __popc(in_warp & ((1U << lane()) - 1));
    for (int w = 0; w < kWarps; ++w) {
      if (w < warp()) before += counts[w];
      total += counts[w];
    }
    __syncthreads();
    if (n <= problem.sequences + 1) pool.swept_before[n] = before;
    if (!is_swept) continue;
    const Range tokens = positions_of(problem, n).slice(0, rows.tokens);
    pool.swept[before] = {problem.offsets ? 0 : n,
                          tokens,
                          pool.source_of(problem, n, rows.read),
                          rows.written,
                          {rows.snapshot, tokens.begin + rows.snapshot_at}};
  }
}

// A thread takes one word of kAtOnce rows at a time. The rows of a copy are adjacent.
template <class Word>
LINATTN_DEVICE void copy_words(HeadState from, Word* to, PartShape shape) {
  constexpr int kAtOnce = 16;
  const int width = shape.row_bytes / int{sizeof(Word)};
#pragma unroll 1
  for (int i = thread_index(); i < ceil_div(shape.rows, kAtOnce) * width; i += kThreads) {
    const int first = i / width * kAtOnce;
    const std::byte* row = from.data + first * from.row_stride;
    Word words[kAtOnce] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n, row += from.row_stride) {
      if (n < shape.rows - first) words[n] = reinterpret_cast<const Word*>(row)[i % width];
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (n < shape.rows - first) to[(first + n) * width + i % width] = words[n];
    }
  }
}

LINATTN_DEVICE void copy_state(const Problem& problem, const PoolWork& pool, std::int64_t sequence,
                               int head) {
  const PoolRows rows = rows_of(problem, sequence);
  if (is_stepped(problem, rows) || rows.read == kNoRow) return;
#pragma unroll 1
  for (int n = kKv; n <= kZ; ++n) {
    const auto part = static_cast<StatePart>(n);
    const StateCopies& copies = pool.copies[part];
    const HeadState to = HeadState::in(copies.rows, copies.row_of(problem, sequence), head);
    if (!to) continue;
    const HeadState from = HeadState::in(part_of(problem.initial, part), rows.read, head);
    const PartShape shape = shape_of(problem, part);
    problem.has_half_pool() ? copy_words(from, reinterpret_cast<std::uint16_t*>(to.data), shape)
                            : copy_words(from, reinterpret_cast<std::uint32_t*>(to.data), shape);
  }
}

__global__ void __launch_bounds__(kThreads)
    open_pool_kernel(const __grid_constant__ Problem problem,
                     const __grid_constant__ PoolWork pool) {
  if (blockIdx.x == 0) {
    if (pool.swept != nullptr) list_swept(problem, pool);
    return;
  }
  const unsigned state = blockIdx.x - 1;
  const auto heads = static_cast<unsigned>(state_heads(problem));
  copy_state(problem, pool, state / heads, static_cast<int>(state % heads) * problem.value.sharing);
}

}  // namespace

PoolWork plan_copies(const Problem& problem, StateSharing sharing, Workspace& workspace) {
  PoolWork pool;
  if (!problem.in_place || problem.pool.dry_run) return pool;
  for (const StatePart part : {kKv, kZ}) {
    const bool copies_all = problem.value.sharing > 1 || (part == kZ && sharing.splits_columns);
    if (!part_of(problem.initial, part) || (!copies_all && sharing.segment == 0)) continue;
    const std::int64_t count =
        copies_all ? problem.sequences : problem.batch * problem.key_length / sharing.segment;
    const PartShape shape = shape_of(problem, part);
    pool.copies[part] = {workspace.take(count, state_heads(problem), shape.rows, shape.row_bytes),
                         copies_all ? 0 : sharing.segment};
    pool.copies[part].rows.sharing = problem.value.sharing;
  }
  return pool;
}

void plan_swept(const Problem& problem, PoolWork& pool, Workspace& workspace) {
  pool.swept =
      workspace.take(1, 1, problem.sequences, sizeof(SweptSequence)).at<SweptSequence>(0, 0);
  pool.swept_before =
      workspace.take(1, 1, problem.sequences + 2, sizeof(std::int64_t)).at<std::int64_t>(0, 0);
}

void launch_open_pool(const Problem& problem, const PoolWork& pool, cudaStream_t stream) {
  const bool copies = pool.copies[kKv].rows || pool.copies[kZ].rows;
  if (!copies && pool.swept == nullptr) return;
  const std::int64_t states = copies ? problem.sequences * state_heads(problem) : 0;
  launch(open_pool_kernel, {1 + states, kThreads, kWarps * sizeof(int)}, stream, problem, pool);
}

}  // namespace linattn::cuda::attention
