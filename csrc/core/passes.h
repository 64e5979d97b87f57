// The passes that make up a call, and their order. A back end supplies the passes.
#pragma once

#include <cstdint>

#include "core/plan.h"

namespace linattn {

enum class Pass : std::uint8_t {
  kSumKeys,     // each segment's (S, z) into the workspace
  kSumQueries,  // each segment's gradient of (S, z) into the workspace
  kScan,        // running totals of each sequence's workspace entries, in place
  kOutput,      // the output, the final state and the centre
  kQueryGrad,   // the gradient of the query, and the token weights
  kKeyGrad,     // the gradients of the key, the value and the initial state
  kClearTail,   // zeros for the tokens past the last packed sequence
};

// A summing pass has a task for each piece: index / pieces locates it, index % pieces is the piece.
inline std::int64_t task_count(const Problem& problem, const Plan& plan, Pass pass) {
  const bool sums = pass == Pass::kSumKeys || pass == Pass::kSumQueries;
  return task_count(problem, plan) * (sums ? plan.pieces : 1);
}

template <class Run>
void run_passes(const Problem& problem, const Plan& plan, Run run) {
  const auto sweep = [&](Pass sum, Pass main) {
    if (task_count(problem, plan) == 0) return;
    if (plan.splits()) {
      run(sum);
      run(Pass::kScan);
    }
    run(main);
  };
  sweep(Pass::kSumKeys, problem.backward ? Pass::kQueryGrad : Pass::kOutput);
  if (problem.backward) sweep(Pass::kSumQueries, Pass::kKeyGrad);
  if (problem.offsets) run(Pass::kClearTail);
}

}  // namespace linattn
