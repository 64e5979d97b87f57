// Cuts a call into enough blocks to fill the card.
#include "cuda/scan/backend.h"

#include "cuda/launch.h"
#include "cuda/scan/layout.h"

namespace linattn::cuda::scan {
namespace {

// A split call goes over its tokens twice, so it is for cards that would be mostly idle. A packed
// row counts as one sequence, since one of its sequences may have nearly all of its tokens.
std::int64_t segment_length(const Problem& problem, int bands) {
  constexpr std::int64_t kShortest = 48;
  constexpr int kBlocksPerMultiprocessor = 8;
  const std::int64_t multiprocessors = current_device().multiprocessors;
  const std::int64_t length = problem.sequences.length;
  const std::int64_t blocks = greater<std::int64_t>(1, problem.batch * bands);
  if (problem.is_invariant || 2 * blocks >= 3 * multiprocessors) return length;
  const std::int64_t segments = ceil_div(kBlocksPerMultiprocessor * multiprocessors, blocks);
  return lesser(
      length, round_up<std::int64_t>(greater(ceil_div(length, segments), kShortest), chunk_for(4)));
}

}  // namespace

Plan plan_for(const Problem& problem) {
  const int bytes = size_of(problem.dtype);
  const Plan whole(problem, width_for(bytes), problem.sequences.length);
  Plan plan(problem, whole.width, segment_length(problem, whole.bands));
  if (problem.backward) {
    const std::int64_t checkpoints =
        first_checkpoint(problem, plan, plan.walks, problem.sequences.length, chunk_for(bytes));
    plan.workspace_bytes += plan.bytes_of(problem, checkpoints, problem.carried_planes());
  }
  return plan;
}

void run(const Problem& problem, const Plan& plan, void* stream) {
  switch (problem.kind) {
    case Kind::kGated:
      return run_gated(problem, plan, stream);
    case Kind::kSelective:
      return run_selective(problem, plan, stream);
    case Kind::kRwkv4:
      return run_rwkv4(problem, plan, stream);
  }
}

}  // namespace linattn::cuda::scan
