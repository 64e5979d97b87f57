// The sizes of a block, and of its shared memory. A block is a band, and each thread has a channel.
#pragma once

#include "cuda/scan/backend.h"

namespace linattn::cuda::scan {

// float64 has half as many of each, to fit the same registers and shared memory.
LINATTN_INLINE constexpr int width_for(int element_bytes) { return 512 / element_bytes; }
LINATTN_INLINE constexpr int chunk_for(int element_bytes) { return 64 / element_bytes; }

// In elements. The planes of the running tile start in different banks.
struct SharedLayout {
  int bases = 0;  // [kBases, S, chunk]; the bases' gradients, [kBases, chunk, width], come first
  int running = 0;
  int end = 0;

  LINATTN_INLINE SharedLayout(const Problem& problem, int width, int chunk, bool sums_basis_grads) {
    if (problem.has_bases()) {
      bases = sums_basis_grads ? kBases * chunk * width : 0;
      running = bases + kBases * problem.planes * chunk;
    }
    end = running + problem.running_planes() * (width + 1);
  }
};

// The workspace has the checkpoints after the summaries. This is the first of a walk's.
LINATTN_INLINE std::int64_t first_checkpoint(const Problem& problem, const Plan& plan,
                                             std::int64_t walk, std::int64_t first_token,
                                             int chunk) {
  if (problem.sequences.offsets) return walk + first_token / chunk;
  return walk * ceil_div<std::int64_t>(plan.split.length, chunk);
}

}  // namespace linattn::cuda::scan
