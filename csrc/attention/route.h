// What one task of a sweeping pass does, on any back end.
#pragma once

#include "attention/plan.h"

namespace linattn::attention {

// The state starts at `source` and takes in the `written` tokens. Then the `read` tokens read it;
// in a causal call each chunk of them is written too. A sum ends by storing the state at `target`.
struct Route {
  static constexpr std::int64_t kNone = -1;
  static constexpr std::int64_t kCallers = -2;  // the initial state, or the final one's gradient

  Task task;  // false if there is nothing to do
  Sweep sweep = Sweep::kForward;
  std::int64_t source = kNone;  // or an entry of the workspace
  std::int64_t target = kNone;
  Range written;
  Range read;
};

LINATTN_INLINE Route route_of(const Problem& problem, const Plan& plan, Pass pass,
                              std::int64_t index) {
  Route route;
  route.sweep = sweep_of(pass);
  const bool forward = route.sweep == Sweep::kForward;
  route.task = locate(problem, plan, only_sums(pass) ? index / plan.parts : index);
  const Task& task = route.task;
  if (!task) return route;
  const Range writers = forward ? task.keys : task.queries;
  const int sums_before = task.position(route.sweep) * task.parts;
  if (only_sums(pass)) {
    const int part = static_cast<int>(index % task.parts);  // in the sweep's order
    if (sums_before + part >= task.sums(problem.causal)) return {};
    if (sums_before + part == 0) route.source = Route::kCallers;
    route.target = first_sum(plan, task, route.sweep) + sums_before + part;
    route.written = writers.slice(forward ? part : task.parts - 1 - part,
                                  ceil_div<std::int64_t>(writers.size(), task.parts));
    return route;
  }
  const int sums_seen = problem.causal ? sums_before : task.sums(false);
  route.source =
      sums_seen == 0 ? Route::kCallers : first_sum(plan, task, route.sweep) + sums_seen - 1;
  if (!problem.causal && sums_seen == 0) route.written = writers;
  route.read = forward ? task.queries : task.keys;
  return route;
}

// Where a route's first state lies. What is absent is zero.
struct Origin {
  StateRows state;
  std::int64_t row = 0;
  bool is_pool = false;  // if so, it has the pool's dtype and layout
};

LINATTN_INLINE Origin origin_of(const Problem& problem, const Plan& plan, const Route& route) {
  if (route.source >= 0) return {plan.states, route.source};
  const bool forward = route.sweep == Sweep::kForward;
  // Of the output heads that share a state, the first takes its gradient.
  if (route.source == Route::kNone || (!forward && route.task.head % problem.value.sharing != 0))
    return {};
  if (!forward) return {problem.grad.final, route.task.sequence};
  const std::int64_t row = initial_row(problem, route.task.sequence);
  return row == kNoRow ? Origin{} : Origin{problem.initial, row, problem.in_place};
}

}  // namespace linattn::attention
