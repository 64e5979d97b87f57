// The order of a call's passes.
#pragma once

#include "attention/plan.h"
#include "attention/rules.h"

namespace linattn::attention {

// Calls visit(rows, bytes in a row) for each result that has a row per token.
template <class Visit>
LINATTN_INLINE void for_each_token_result(const Problem& problem, Visit visit) {
  const int size = size_of(problem.dtype);
  if (!problem.backward) return visit(problem.out, problem.value_dim * size);
  const Gradients& grad = problem.grad;
  visit(grad.query, problem.key_dim * size);
  visit(grad.key, problem.key_dim * size);
  visit(grad.value, problem.value_dim * size);
  if (problem.low_rank) {
    visit(grad.low_rank.a, problem.key_dim * size);
    visit(grad.low_rank.b, problem.key_dim * size);
  }
  if (grad.state_space.gate) visit(grad.state_space.gate, problem.value_dim * size);
  const auto visit_gates = [&](const Rows& rows, int width) {
    visit(rows, width * size_of(state_dtype(problem.dtype)));
  };
  if (grad.log_decay) visit_gates(grad.log_decay, problem.log_decay.width);
  with_rule(problem, [&](auto rule) { rule.for_each_gate_grad(problem, visit_gates); });
}

// Calls run(pass) for each pass. One must have ended before the next begins.
template <class Run>
void run_passes(const Problem& problem, const Plan& plan, Run run) {
  bool has_forward_sums = false;
  const auto sweep = [&](Pass pass) {
    const bool forward = sweep_of(pass) == Sweep::kForward;
    if (plan.split.splits() && !(forward && has_forward_sums)) {
      run(forward ? Pass::kSumKeys : Pass::kSumQueries);
      run(forward ? Pass::kScanKeys : Pass::kScanQueries);
    }
    has_forward_sums |= forward && plan.has_transitions;
    run(pass);
  };
  if (task_count(problem, plan) != 0 && !problem.backward) {
    sweep(Pass::kOutput);
  } else if (task_count(problem, plan) != 0) {
    with_rule(problem, [&]<class Rule>(Rule) {
      for (const Pass pass : Rule::kBackwardPasses) sweep(pass);
    });
    if (problem.grad.log_decay) run(Pass::kDecayGrad);
  }
  if (problem.offsets) run(Pass::kClearTail);
}

}  // namespace linattn::attention
