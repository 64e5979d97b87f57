// Which sequences of a step the kernel for a few tokens runs. The chunked kernels run the others.
#pragma once

#include "attention/problem.h"

namespace linattn::cpu::attention {

// Up to this many tokens, steps on the caller's state cost less than a chunk.
inline constexpr std::int64_t kMostSteps = 6;

// Whether step.h runs the sequence. It also writes the zeros of a skipped one.
LINATTN_INLINE bool is_stepped(const linattn::attention::Problem& problem, const PoolRows& rows) {
  if (!problem.in_place) return false;
  return rows.is_skipped || rows.tokens <= (problem.is_invariant ? 0 : kMostSteps);
}

}  // namespace linattn::cpu::attention
