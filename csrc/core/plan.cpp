#include "core/plan.h"

#include <algorithm>

namespace linattn {
namespace {

constexpr std::int64_t kMarkSpan = 512;

// An entry holds kv, then z, then any decays.
std::int64_t entry_bytes(const Problem& problem) {
  return std::int64_t{problem.key_dim} * (problem.value_dim + (problem.log_decay ? 2 : 1)) *
         size_of(state_dtype(problem.dtype));
}

void plan_sums(const Problem& problem, Plan& plan) {
  if (problem.offsets) {
    const std::int64_t whole_spans = problem.key_length / plan.key_span;
    plan.slots += whole_spans;
    plan.entries = 2 * whole_spans;
  } else {
    plan.slots *= plan.segments;
    plan.entries = plan.slots;
  }
  // Of two segments only the first is summed, which would leave half of the machine idle.
  if (problem.causal && plan.segments == 2) plan.pieces = 2;
  plan.entries *= plan.pieces;
}

void plan_marks(const Problem& problem, Plan& plan) {
  plan.mark_span = std::min(kMarkSpan, plan.key_span);
  plan.first_mark = plan.entries;
  plan.entries += problem.batch * inner_marks(problem, plan);
  if (problem.initial.kv) plan.entries += problem.sequences;
}

}  // namespace

Plan make_plan(const Problem& problem, std::int64_t wanted_tasks, std::int64_t min_span,
               std::int64_t chunk) {
  const std::int64_t lanes = std::max<std::int64_t>(1, problem.batch * problem.heads);
  const std::int64_t longest = std::max(problem.key_length, problem.query_length);
  // Under the delta rule a segment multiplies the state by a matrix, so sums do not add up.
  const std::int64_t cuts =
      problem.beta ? 1
                   : std::max<std::int64_t>(1, std::min(wanted_tasks / lanes, longest / min_span));
  const auto span = [&](std::int64_t length) {
    const std::int64_t even = ceil_div(length, cuts);
    const bool holds_marks = problem.grad.log_decay && even > kMarkSpan;
    return std::max(chunk, round_up(even, holds_marks ? kMarkSpan : chunk));
  };

  Plan plan;
  plan.key_span = span(problem.key_length);
  plan.query_span = span(problem.query_length);
  plan.segments = static_cast<int>(std::max<std::int64_t>(1, ceil_div(longest, span(longest))));
  plan.slots = problem.sequences;
  if (plan.splits() && problem.sequences != 0) plan_sums(problem, plan);
  if (problem.grad.log_decay) plan_marks(problem, plan);
  return plan;
}

std::int64_t sums_bytes(const Problem& problem, const Plan& plan) {
  return plan.entries * problem.heads * entry_bytes(problem);
}

void attach_sums(const Problem& problem, Plan& plan, std::byte* workspace) {
  if (plan.entries == 0) return;
  const std::int64_t entry = entry_bytes(problem);
  const std::int64_t row = std::int64_t{problem.value_dim} * size_of(state_dtype(problem.dtype));
  plan.sums.kv = {workspace, entry * problem.heads, entry, row};
  plan.sums.z = {workspace + row * problem.key_dim, entry * problem.heads, entry, 0};
  plan.decays = plan.sums.z;
  plan.decays.data += std::int64_t{problem.key_dim} * size_of(state_dtype(problem.dtype));
}

}  // namespace linattn
