// The update rules, and the questions that code outside them asks of a call's rule.
#pragma once

#include "attention/rules/additive.h"
#include "attention/rules/delta.h"
#include "attention/rules/dplr.h"
#include "attention/rules/state_space.h"

namespace linattn::attention {

// Returns visit(Rule{}) for the rule of this call.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `visit` runs where its caller does
#endif
template <class Visit>
LINATTN_INLINE auto with_rule(const Problem& problem, Visit visit) {
  if (DeltaRule::is_chosen(problem)) return visit(DeltaRule{});
  if (DplrRule::is_chosen(problem)) return visit(DplrRule{});
  if (StateSpaceRule::is_chosen(problem)) return visit(StateSpaceRule{});
  return visit(AdditiveRule{});
}

// Calls visit(Rule{}) for the rule whose Decays read this call's.
template <class Visit>
void with_decays(const Problem& problem, Visit visit) {
  problem.state_space.has_rate() ? visit(StateSpaceRule{}) : visit(AdditiveRule{});
}

LINATTN_INLINE bool erases(const Problem& problem) {
  return with_rule(problem, [](auto rule) LINATTN_LAMBDA { return decltype(rule)::kErases; });
}

LINATTN_INLINE bool decays(const Problem& problem) {
  return with_rule(problem, [&](auto rule) LINATTN_LAMBDA { return rule.decays(problem); });
}

// For a backward call whose results are in place: visit(rows, width) must point `rows` to a fresh,
// dense [B, heads, Tq, width] in the state dtype.
template <class Visit>
void for_each_scratch(Problem& problem, Visit visit) {
  if (problem.normalize) visit(problem.grad.weights, 2);
  with_rule(problem, [&](auto rule) { rule.for_each_scratch(problem, visit); });
}

}  // namespace linattn::attention
