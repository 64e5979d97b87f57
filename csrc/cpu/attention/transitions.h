// Splits a sequence under a rule that erases; see attention/plan.h.
//
// The columns of a state are independent, so any of them are summed as a problem of their own. P is
// what becomes of the identity if all values are 0.
#pragma once

#include "attention/route.h"
#include "cpu/attention/multiplier.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Takes a route of the summing pass.
struct SumRoute {
  void (*sum)(const Problem&, const Plan&, const Pairing&, const Route&);
  const Pairing& pairing;

  void operator()(const Problem& problem, const Plan& plan, const Route& route) const {
    sum(problem, plan, pairing, route);
  }
};

// One of a segment's two tasks. They are B and P, or the halves of B where no P is needed: the
// first segment starts from the caller's state, and a reverse sweep finds P already there.
template <class T>
void sum_columns(Problem problem, Plan plan, Route route, bool is_second, SumRoute sum) {
  if (is_second) plan.states.z = {};
  if (route.sweep == Sweep::kReverse || route.source == Route::kCallers) {
    const int middle = lesser(padded(ceil_div(problem.value_dim, 2)), problem.value_dim);
    const auto skip_half = [&](Rows& rows, DType dtype) {
      if (rows && is_second) rows.data += middle * size_of(dtype);
    };
    for (Rows* rows : {&problem.value, &problem.grad.out}) skip_half(*rows, problem.dtype);
    const DType wide = state_dtype(problem.dtype);
    for (Rows* rows : {&problem.grad.final.kv, &plan.states.kv}) skip_half(*rows, wide);
    Rows& initial = problem.initial.kv;
    if (!problem.values_first) {
      skip_half(initial, problem.has_half_pool() ? problem.pool_dtype : wide);
    } else if (is_second) {
      initial.data += middle * initial.row_stride;
    }
    problem.value_dim = is_second ? problem.value_dim - middle : middle;
    if (problem.value_dim > 0) sum(problem, plan, route);
  } else if (is_second) {
    const Matrix<T> zeros(1, problem.key_dim);
    const Matrix<T> identity(problem.key_dim, problem.key_dim);
    for (int k = 0; k < problem.key_dim; ++k) identity[k][k] = 1;
    problem.value_dim = problem.key_dim;
    problem.value = {reinterpret_cast<std::byte*>(zeros.data)};
    problem.initial = {{reinterpret_cast<std::byte*>(identity.data), 0, 0,
                        identity.stride * std::int64_t{sizeof(T)}},
                       {}};
    problem.in_place = false;
    route.source = Route::kCallers;
    plan.states.kv = plan.transitions;
    sum(problem, plan, route);
  } else {
    sum(problem, plan, route);
  }
}

// Whether a transition is far larger than that of stable keys and gates, or holds a NaN.
template <class T>
bool expands(const Matrix<T>& transition, int size) {
  constexpr T kLargest = 4;
  int large = 0;
  for (int k = 0; k < size; ++k) {
    for (int c = 0; c < size; ++c) large += magnitude(transition(k, c)) <= kLargest ? 0 : 1;
  }
  return large > 0;
}

// Turns a sequence's sums into the states after their segments. Its first task does all of it.
//
// If P expands, P S and B may overflow or cancel although the true state is small. Such a segment
// is summed again, from the state before it.
template <class T>
void scan_transitions(const Problem& problem, const Plan& plan, Sweep sweep, std::int64_t index,
                      SumRoute sum) {
  const Task task = locate(problem, plan, index);
  const int count = task.sums(true);
  if (!task || task.segment != 0 || count < 2) return;
  const bool forward = sweep == Sweep::kForward;
  const std::int64_t first = first_sum(plan, task, sweep);
  State<T> before(problem);
  State<T> after(problem);
  Matrix<T> stored(padded(problem.key_dim), problem.key_dim);
  Matrix<T> transposed(padded(problem.key_dim), problem.key_dim);
  for (int i = 1; i < count; ++i) {
    const std::int64_t segment = forward ? i : count - i;
    for (int k = 0; k < problem.key_dim; ++k)
      std::memcpy(stored[k], plan.transitions.at(task.first_entry + segment, task.head, k),
                  problem.key_dim * sizeof(T));
    if (expands(stored, problem.key_dim)) {
      Route route = route_of(problem, plan, forward ? Pass::kSumKeys : Pass::kSumQueries,
                             index + segment * problem.heads);
      route.source = route.target - 1;
      sum(problem, plan, route);
      continue;
    }
    if (!forward) transposed.transpose_from(stored);
    const View<T> transition = forward ? stored : transposed;
    before.load_from(plan.states, first + i - 1, task.head);
    after.load_from(plan.states, first + i, task.head);
    for_each_tile<T>(after.kv.rows, after.kv.columns, [&](auto tile) LINATTN_LAMBDA {
      tile.add_product(transition, before.kv, 0, problem.key_dim);
      tile.store_to(after.kv, [&](Vec<T> product, int k, int c)
                                  LINATTN_LAMBDA { return load(after.kv[k] + c) + product; });
    });
    after.store_to(plan.states, first + i, task.head);
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
