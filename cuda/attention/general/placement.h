// How much scratch a block of the general kernel needs, and where it keeps it.
#pragma once

#include "attention/centre.h"
#include "attention/rules.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/padding.h"

namespace linattn::cuda::attention {

inline constexpr int kGeneralChunk = 16;
inline constexpr int kTokenElements = 3;              // a Token<T>, in units of T
inline constexpr int kDecayRows = kGeneralChunk + 3;  // the gates, and the two terms of their total

LINATTN_INLINE int decay_width(const Problem& problem) {
  return greater(1, problem.log_decay.width);
}

// In the order in which GeneralChunk's constructor takes them.
inline int chunk_elements(const Problem& problem) {
  const int widest = odd_stride(greater(problem.key_dim, problem.value_dim));
  return kGeneralChunk * (kTokenElements + 2 + odd_stride(kGeneralChunk) + 5 * widest) +
         3 * widest + Sample::kMaxSize +
         (decays(problem) ? kDecayRows * odd_stride(decay_width(problem)) : 0);
}

LINATTN_INLINE int state_elements(const Problem& problem) {
  return odd_stride(problem.key_dim) * odd_stride(problem.value_dim);
}

// What shared memory cannot hold goes to global memory: first the state, then the chunk as well.
// Few blocks then take all jobs in turn, so that this memory stays small and in the L2 cache.
struct Placement {
  int chunk_bytes;
  int shared_bytes;
  int global_bytes;  // per block
  std::int64_t max_blocks;
};

inline Placement place(const Problem& problem, const Device& device) {
  const int element = size_of(state_dtype(problem.dtype));
  const int chunk = chunk_elements(problem) * element;
  const int all = chunk + state_elements(problem) * element;
  if (all <= device.shared_bytes) return {chunk, all, 0, std::numeric_limits<int>::max()};
  const int shared = chunk <= device.shared_bytes ? chunk : 0;
  return {chunk, shared, all - shared, 2 * device.multiprocessors};
}

inline std::int64_t general_scratch_bytes(const Problem& problem, const Plan& plan,
                                          const Device& device) {
  const Placement placement = place(problem, device);
  const std::int64_t most_jobs =
      task_count(problem, plan) * greater(plan.parts, problem.backward ? 2 : 1);
  return lesser(most_jobs, placement.max_blocks) * placement.global_bytes;
}

}  // namespace linattn::cuda::attention
