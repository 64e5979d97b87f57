#include "attention/plan.h"

#include <algorithm>

#include "attention/rules.h"

namespace linattn::attention {
namespace {

constexpr std::int64_t kCheckpointInterval = 512;

// An entry holds kv, then z, then any decays.
std::int64_t entry_bytes(const Problem& problem) {
  return std::int64_t{problem.key_dim} * (problem.value_dim + (problem.log_decay ? 2 : 1)) *
         size_of(state_dtype(problem.dtype));
}

void plan_checkpoints(const Problem& problem, Plan& plan) {
  plan.checkpoint_interval = std::min(kCheckpointInterval, plan.split.length);
  plan.first_checkpoint = plan.entries;
  plan.entries += problem.batch * inner_checkpoints(problem, plan);
  if (problem.initial.kv) plan.entries += problem.sequences;
  plan.first_gradient_sweep = with_rule(problem, []<class Rule>(Rule) {
    return Rule::kBackwardPasses.back() == Pass::kKeyGrad ? Sweep::kForward : Sweep::kReverse;
  });
}

}  // namespace

Plan make_plan(const Problem& problem, std::int64_t wanted_tasks, std::int64_t min_length,
               std::int64_t chunk) {
  const std::int64_t heads = std::max<std::int64_t>(1, problem.batch * problem.heads);
  const std::int64_t longest = std::max(problem.key_length, problem.query_length);
  const bool splits = with_rule(problem, []<class Rule>(Rule) { return Rule::kSumsSegments; });
  const std::int64_t segments =
      splits ? std::max<std::int64_t>(1, std::min(wanted_tasks / heads, longest / min_length)) : 1;
  const auto segment_length = [&](std::int64_t length) {
    const std::int64_t even = ceil_div(length, segments);
    const bool holds_checkpoints = problem.grad.log_decay && even > kCheckpointInterval;
    return std::max(chunk, round_up(even, holds_checkpoints ? kCheckpointInterval : chunk));
  };

  Plan plan;
  plan.split.length = segment_length(problem.key_length);
  plan.split.count =
      static_cast<int>(std::max<std::int64_t>(1, ceil_div(longest, segment_length(longest))));
  plan.segment_queries = segment_length(problem.query_length);
  plan.slots = plan.split.slots(problem.key_sequences());
  // Of two segments only the first is summed, which would leave half of the machine idle.
  if (problem.causal && plan.split.count == 2) plan.parts = 2;
  plan.entries = plan.split.partials(problem.key_sequences()) * plan.parts;
  if (problem.grad.log_decay) plan_checkpoints(problem, plan);
  return plan;
}

std::int64_t workspace_bytes(const Problem& problem, const Plan& plan) {
  return plan.entries * problem.heads * entry_bytes(problem);
}

void attach_workspace(const Problem& problem, Plan& plan, std::byte* workspace) {
  if (plan.entries == 0) return;
  const std::int64_t entry = entry_bytes(problem);
  const std::int64_t row = std::int64_t{problem.value_dim} * size_of(state_dtype(problem.dtype));
  plan.states.kv = {workspace, entry * problem.heads, entry, row};
  plan.states.z = {workspace + row * problem.key_dim, entry * problem.heads, entry, 0};
  plan.decays = plan.states.z;
  plan.decays.data += std::int64_t{problem.key_dim} * size_of(state_dtype(problem.dtype));
}

}  // namespace linattn::attention
