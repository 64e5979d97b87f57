#include "attention/plan.h"

#include <algorithm>

#include "attention/rules.h"

namespace linattn::attention {
namespace {

// An entry holds kv, then z, then any decays.
std::int64_t entry_bytes(const Problem& problem) {
  return std::int64_t{problem.key_dim} * (problem.value_dim + (problem.log_decay ? 2 : 1)) *
         size_of(state_dtype(problem.dtype));
}

std::int64_t row_bytes(const Problem& problem) {
  return std::int64_t{problem.value_dim} * size_of(state_dtype(problem.dtype));
}

std::int64_t transition_count(const Problem& problem, const Plan& plan) {
  return plan.has_transitions ? plan.split.partials(problem.key_sequences()) : 0;
}

std::int64_t transition_row_bytes(const Problem& problem) {
  return std::int64_t{problem.key_dim} * size_of(state_dtype(problem.dtype));
}

// How many of `most` segments pay under a rule that erases. A sweep takes three products with each
// column of a state, and a sum takes two. Only the segments between the first and the last need a
// transition, which has K columns.
std::int64_t segments_that_pay(const Problem& problem, std::int64_t most) {
  const auto time = [&](std::int64_t count) {
    const std::int64_t summed = (count - 1) * problem.value_dim + (count - 2) * problem.key_dim;
    return static_cast<double>(2 * summed + 3 * count * problem.value_dim) /
           static_cast<double>(count * count);
  };
  return most > 2 && time(most) >= time(2) ? 2 : most;
}

void plan_checkpoints(const Problem& problem, Plan& plan) {
  plan.entries += problem.batch * inner_spans(problem);
  if (problem.initial.kv) plan.entries += problem.sequences;
  plan.first_gradient_sweep = with_rule(problem, []<class Rule>(Rule) {
    return Rule::kBackwardPasses.back() == Pass::kKeyGrad ? Sweep::kForward : Sweep::kReverse;
  });
}

}  // namespace

Plan make_plan(const Problem& problem, std::int64_t wanted_tasks, std::int64_t min_length,
               std::int64_t chunk, bool can_use_transitions) {
  const std::int64_t heads = std::max<std::int64_t>(1, problem.batch * problem.heads);
  const std::int64_t longest = std::max(problem.key_length, problem.query_length);
  // The scan of a segment's transition costs as much as K / 3 tokens.
  if (erases(problem))
    min_length = std::max<std::int64_t>(min_length, 2 * std::int64_t{problem.key_dim});
  std::int64_t segments =
      std::max<std::int64_t>(1, std::min(wanted_tasks / heads, longest / min_length));
  if (problem.is_invariant && !problem.backward) segments = 1;
  if (erases(problem)) segments = can_use_transitions ? segments_that_pay(problem, segments) : 1;
  const bool has_spans = moves_centre(problem) || problem.grad.log_decay;
  const std::int64_t unit = has_spans ? kSpan : chunk;
  const auto segment_length = [&](std::int64_t length) {
    return std::max(unit, round_up(ceil_div(length, segments), unit));
  };

  Plan plan;
  plan.split.length = segment_length(problem.key_length);
  plan.split.count =
      static_cast<int>(std::max<std::int64_t>(1, ceil_div(longest, segment_length(longest))));
  plan.segment_queries = segment_length(problem.query_length);
  plan.slots = plan.split.slots(problem.key_sequences());
  plan.has_transitions = erases(problem) && plan.split.splits();
  // Of two segments only the first is summed, which would leave half of the machine idle.
  if (problem.causal && plan.split.count == 2 && !plan.has_transitions) plan.parts = 2;
  const std::int64_t sums = plan.split.partials(problem.key_sequences()) * plan.parts;
  if (plan.has_transitions && problem.backward) plan.first_reverse_sum = sums;
  plan.entries = plan.sums = plan.first_reverse_sum + sums;
  if (problem.grad.log_decay) plan_checkpoints(problem, plan);
  return plan;
}

std::int64_t workspace_bytes(const Problem& problem, const Plan& plan) {
  const std::int64_t centres =
      moves_centre(problem) ? plan.sums + problem.batch * inner_spans(problem) + problem.sequences
                            : 0;
  const std::int64_t transitions =
      transition_count(problem, plan) * problem.key_dim * transition_row_bytes(problem);
  return problem.heads *
         (plan.entries * entry_bytes(problem) + centres * row_bytes(problem) + transitions);
}

void attach_workspace(const Problem& problem, Plan& plan, std::byte* workspace) {
  const std::int64_t entry = entry_bytes(problem);
  const std::int64_t row = row_bytes(problem);
  if (moves_centre(problem)) {
    plan.sum_centres = {workspace + plan.entries * problem.heads * entry, row * problem.heads, row,
                        0};
    plan.span_centres = plan.sum_centres;
    plan.span_centres.data += plan.sums * problem.heads * row;
  }
  if (plan.has_transitions) {  // and so no centres
    const std::int64_t keys = transition_row_bytes(problem);
    const std::int64_t matrix = keys * problem.key_dim;
    plan.transitions = {workspace + plan.entries * problem.heads * entry, matrix * problem.heads,
                        matrix, keys};
  }
  if (plan.entries == 0) return;
  plan.states.kv = {workspace, entry * problem.heads, entry, row};
  plan.states.z = {workspace + row * problem.key_dim, entry * problem.heads, entry, 0};
  plan.decays = plan.states.z;
  plan.decays.data += std::int64_t{problem.key_dim} * size_of(state_dtype(problem.dtype));
}

}  // namespace linattn::attention
