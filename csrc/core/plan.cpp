#include "core/plan.h"

#include <algorithm>

namespace linattn {
namespace {

// An entry holds kv and then z, in one row more.
std::int64_t entry_bytes(const Problem& problem) {
  return std::int64_t{problem.key_dim} * (problem.value_dim + 1) *
         size_of(state_dtype(problem.dtype));
}

}  // namespace

Plan make_plan(const Problem& problem, std::int64_t wanted_tasks, std::int64_t min_span,
               std::int64_t chunk) {
  const std::int64_t lanes = std::max<std::int64_t>(1, problem.batch * problem.heads);
  const std::int64_t longest = std::max(problem.key_length, problem.query_length);
  const std::int64_t cuts =
      std::max<std::int64_t>(1, std::min(wanted_tasks / lanes, longest / min_span));
  const auto span = [&](std::int64_t length) {
    return std::max(chunk, round_up(ceil_div(length, cuts), chunk));
  };

  Plan plan;
  plan.key_span = span(problem.key_length);
  plan.query_span = span(problem.query_length);
  plan.segments = static_cast<int>(std::max<std::int64_t>(1, ceil_div(longest, span(longest))));
  plan.slots = problem.sequences;
  if (!plan.splits() || problem.sequences == 0) return plan;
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
}

}  // namespace linattn
