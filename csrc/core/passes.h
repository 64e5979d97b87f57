// The passes that make up a call, and their order. A back end supplies the passes.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/plan.h"

namespace linattn {

enum class Pass : std::uint8_t {
  kSumKeys,     // each segment's (S, z) into the workspace
  kSumQueries,  // each segment's gradient of (S, z) into the workspace
  kScan,        // running totals of each sequence's workspace entries, in place
  kOutput,      // the output, the final state and the centre
  kQueryGrad,   // the gradient of the query, and the token weights
  kKeyGrad,     // the gradients of the key, the value and the initial state
  kResiduals,   // the delta rule's residuals, for the two passes above
  kDecayGrad,   // the gradient of log_decay, from the terms that those two leave
  kClearTail,   // zeros for the tokens past the last packed sequence
};

LINATTN_INLINE bool only_sums(Pass pass) {
  return pass == Pass::kSumKeys || pass == Pass::kSumQueries;
}

// A pass that only sums has a task for each piece of a segment.
LINATTN_INLINE std::int64_t task_count(const Problem& problem, const Plan& plan, Pass pass) {
  return task_count(problem, plan) * (only_sums(pass) ? plan.pieces : 1);
}

// Calls visit(rows, bytes in a row) for each result that has a row per token.
template <class Visit>
LINATTN_INLINE void for_each_token_result(const Problem& problem, Visit visit) {
  const int size = size_of(problem.dtype);
  if (!problem.backward) return visit(problem.out, problem.value_dim * size);
  const Gradients& grad = problem.grad;
  const int exact_size = size_of(state_dtype(problem.dtype));
  visit(grad.query, problem.key_dim * size);
  visit(grad.key, problem.key_dim * size);
  visit(grad.value, problem.value_dim * size);
  if (grad.log_decay) visit(grad.log_decay, problem.log_decay.width * exact_size);
  if (grad.beta) visit(grad.beta, exact_size);
}

template <class Run>
void run_passes(const Problem& problem, const Plan& plan, Run run) {
  const auto sweep = [&](Pass sum, Pass main) {
    if (plan.splits()) {
      run(sum);
      run(Pass::kScan);
    }
    run(main);
  };
  if (task_count(problem, plan) != 0) {
    if (!problem.backward) {
      sweep(Pass::kSumKeys, Pass::kOutput);
    } else if (problem.beta) {  // which is never split
      for (const Pass pass : {Pass::kResiduals, Pass::kKeyGrad, Pass::kQueryGrad}) run(pass);
    } else {
      sweep(Pass::kSumKeys, Pass::kQueryGrad);
      sweep(Pass::kSumQueries, Pass::kKeyGrad);
    }
    if (problem.grad.log_decay) run(Pass::kDecayGrad);
  }
  if (problem.offsets) run(Pass::kClearTail);
}

}  // namespace linattn
