// The mLSTM's gates and their gradients, for every back end. From the logits i and f:
//
//   m_t = max(log sigmoid(f_t) + m_{t-1}, i_t)          the stabiliser
//   g_t = log sigmoid(f_t) + (m_{t-1} - m_t)            the log decay
//   weight_t = exp(i_t - m_t)
//
// The state that these give is the true one divided by exp(m), whatever m is. So m's rounding costs
// no accuracy, as long as g and the weight are formed from the rounded numbers. All three results
// are 0 for a token that the call ignores or leaves out.
//
// For the same reason m counts as a constant in the gradients of g and of the weight. Its shares
// there would only cancel each other, and their rounding errors would add up along the tokens. What
// does depend on m is eps (divisor.h) and the scale of a state (models/_mlstm.py).
#pragma once

#include "base/step_size.h"
#include "mlstm/problem.h"
#include "mlstm/scan.h"

namespace linattn::mlstm {

// m stays above this, where exp(m) has long been 0. So m_{t-1} - m_t is never inf - inf, and a last
// bit of m stays small beside 1.
inline constexpr int kLowestStabilizer = -10000;

// One head of one sequence. Tokens count from the sequence's first.
template <class Team>
struct Head {
  using T = typename Team::Scalar;

  const Team& team;
  const GatesProblem& problem;
  std::int64_t batch;
  Range tokens;
  int head;
  PoolRows rows;

  LINATTN_TEAM bool ignores(std::int64_t t) const {
    return problem.mask.ignores(batch, tokens.begin + t);
  }
  LINATTN_TEAM T load(const Planes& tensor, std::int64_t t) const {
    return team.load(tensor, batch, tokens.begin + t, head);
  }
  LINATTN_TEAM void store(const Planes& tensor, std::int64_t t, T x) const {
    team.store(tensor, batch, tokens.begin + t, head, x);
  }
  LINATTN_TEAM T load_state(const Planes& state, std::int64_t row) const {
    return state && row != kNoRow ? team.load(state, row, head, 0) : 0;
  }
  LINATTN_TEAM void store_state(const Planes& state, std::int64_t row, T x) const {
    if (state && row != kNoRow) team.store(state, row, head, 0, x);
  }
};

// The recurrence of m. A map is x -> max(x + a, b).
template <class Team>
struct Stabilizer : Head<Team> {
  using Base = Head<Team>;
  using Base::problem, Base::rows, Base::team, Base::load, Base::store, typename Base::T;

  LINATTN_TEAM static Map<T> compose(Map<T> first, Map<T> second) {
    return {first.a + second.a, greater(first.b + second.a, second.b)};
  }
  LINATTN_TEAM static T apply(Map<T> map, T x) {
    return greater(greater(x + map.a, map.b), T(kLowestStabilizer));
  }

  LINATTN_TEAM T start() const {
    const T m = Base::load_state(problem.initial, rows.read);
    if (rows.snapshot_at == 0) Base::store_state(problem.final, rows.snapshot, m);
    return m;
  }

  LINATTN_TEAM Map<T> map(std::int64_t t) const {
    if (Base::ignores(t)) return {0, -kInfinity<T>};
    const T f = load(problem.f, t);
    const T tail = team.exp(-magnitude(f));
    return {-softplus_from<T>(-f, tail / (2 + tail)), load(problem.i, t)};
  }

  LINATTN_TEAM void finish(std::int64_t t, Map<T> own, T before, T m) const {
    if (t + 1 == rows.snapshot_at) Base::store_state(problem.final, rows.snapshot, m);
    if (Base::ignores(t)) return clear(t);
    store(problem.m, t, m);
    store(problem.g, t, own.a + (before - m));
    store(problem.weight, t, team.exp(own.b - m));
  }

  LINATTN_TEAM void clear(std::int64_t t) const {
    store(problem.m, t, 0);
    store(problem.g, t, 0);
    store(problem.weight, t, 0);
  }

  LINATTN_TEAM void end(T m) const { Base::store_state(problem.final, rows.written, m); }
};

// The recurrence of m's gradient, from the last token to the first. It passes from m_t to i_t where
// the two are equal, and otherwise to f_t and m_{t-1}. A map is x -> a x + b, where a is 0 or 1.
template <class Team>
struct StabilizerGradient : Head<Team> {
  using Base = Head<Team>;
  using Base::problem, Base::rows, Base::team, Base::load, Base::store, typename Base::T;

  LINATTN_TEAM static T apply(Map<T> map, T x) { return map.a == 0 ? map.b : x + map.b; }
  LINATTN_TEAM static Map<T> compose(Map<T> first, Map<T> second) {
    return {first.a * second.a, apply(second, first.b)};
  }

  LINATTN_TEAM T start() const { return Base::load_state(problem.grad.final, rows.written); }

  LINATTN_TEAM Map<T> map(std::int64_t from_end) const {
    const std::int64_t t = rows.tokens - 1 - from_end;
    if (Base::ignores(t)) return {1, 0};
    const T m = load(problem.m, t);
    if (m == load(problem.i, t) || m == kLowestStabilizer) return {0, 0};
    return {1, load(problem.grad.m, t)};
  }

  LINATTN_TEAM void finish(std::int64_t from_end, Map<T> /*own*/, T later, T passed) const {
    const std::int64_t t = rows.tokens - 1 - from_end;
    if (Base::ignores(t)) return clear(t);
    const T i = load(problem.i, t);
    const T m = load(problem.m, t);
    const T through_m = m == i ? later + load(problem.grad.m, t) : 0;
    store(problem.grad.i, t, load(problem.grad.weight, t) * team.exp(i - m) + through_m);
    store(problem.grad.f, t,
          (load(problem.grad.g, t) + passed) / (1 + team.exp(load(problem.f, t))));
  }

  LINATTN_TEAM void clear(std::int64_t t) const {
    store(problem.grad.i, t, 0);
    store(problem.grad.f, t, 0);
  }

  LINATTN_TEAM void end(T passed) const {
    Base::store_state(problem.grad.initial, rows.read, passed);
  }
};

template <class Team>
LINATTN_TEAM Head<Team> head_of(const Team& team, const GatesProblem& problem, std::int64_t task) {
  const Sequences& sequences = problem.sequences;
  const std::int64_t n = task / problem.heads;
  const auto head = static_cast<int>(task % problem.heads);
  const bool is_tail = n == sequences.count;
  const Range tokens = is_tail ? sequences.packed_tail() : sequence_tokens(sequences, n);
  const PoolRows rows = is_tail ? PoolRows{} : problem.pool.rows_of(n, tokens.size());
  return {team, problem, sequences.offsets ? 0 : n, tokens, head, rows};
}

// Runs one task, with Stabilizer or StabilizerGradient.
template <template <class> class Recurrence, class Team>
LINATTN_TEAM void run_gates(const Team& team, const GatesProblem& problem, std::int64_t task) {
  const Recurrence<Team> recurrence{head_of(team, problem, task)};
  const std::int64_t taken = recurrence.rows.tokens;
  auto& carry = team.scratch().carry;
  team.each(1, [&](int /*thread*/) LINATTN_LAMBDA { carry = recurrence.start(); });
  scan(team, recurrence, taken);
  team.each(1, [&](int /*thread*/) LINATTN_LAMBDA { recurrence.end(carry); });
  team.each(recurrence.tokens.size() - taken,
            [&](std::int64_t t) LINATTN_LAMBDA { recurrence.clear(taken + t); });
}

}  // namespace linattn::mlstm
