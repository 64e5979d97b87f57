// The passes that run along the segments' sums and along the gates.
#pragma once

#include "attention/centre.h"
#include "attention/decay_grad.h"
#include "attention/rules.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/raw_gates.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// totals[k] = the sum of channel k's log decays, for as many channels as there are.
template <class T>
void total_log_decays(const Problem& problem, const Task& task, Range tokens, double* totals) {
  const int width = problem.log_decay.width;
  for (int k = 0; k < width; ++k) totals[k] = 0;
  with_decays(problem, [&]<class Rule>(Rule) {
    const typename Rule::template Decays<T> log_decay(problem, task.batch, task.head);
    for (std::int64_t token = tokens.begin; width != 0 && token < tokens.end; ++token) {
      for (int k = 0; k < width; ++k) totals[k] += log_decay(token, k);
    }
  });
}

// Stores the total log decay of the tokens that a route has summed.
template <class T>
void sum_decay(const Problem& problem, const Plan& plan, const Route& route) {
  const int width = problem.log_decay.width;
  double totals[kMaxDim];
  total_log_decays<T>(problem, route.task, route.written, totals);
  T* to = plan.decays.at<T>(route.target, route.task.head);
  for (int k = 0; k < width; ++k) to[k] = T(totals[k]);
}

// Turns a sequence's workspace entries into running totals. Its first task does all of it.
template <class T>
void scan(const Problem& problem, const Plan& plan, Sweep sweep, const Task& task) {
  if (!task || task.segment != 0) return;
  const auto at = [&](const Rows& rows, int i, int k = 0) {
    return rows.at<T>(first_sum(plan, task, sweep) + i, task.head, k);
  };
  const bool shifts = moves_centre(problem);
  const int width = problem.value_dim;
  const int count = task.sums(problem.causal);
  for (int k = 0; count > 1 && k < problem.key_dim; ++k) {
    // The roundings of a float32 total, times the centres' changes, would show in dq.
    double totals[kMaxDim];
    double z_total = at(plan.states.z, 0)[k];
    const T* first = at(plan.states.kv, 0, k);
    for (int v = 0; v < width; ++v) totals[v] = first[v];
    for (int i = 1; i < count; ++i) {
      if (shifts) {
        const T* from = at(plan.sum_centres, i - 1);
        const T* to = at(plan.sum_centres, i);
        if (sweep == Sweep::kForward) {
          for (int v = 0; v < width; ++v) totals[v] -= z_total * (to[v] - from[v]);
        } else {
          for (int v = 0; v < width; ++v) z_total += totals[v] * (to[v] - from[v]);
        }
      }
      const T log = problem.log_decay ? at(plan.decays, i)[problem.log_decay.width > 1 ? k : 0] : 0;
      const auto [high, low] = decay_factor<T>(half_log_decay<T>(splat(log)));
      const double half = double{high[0]} + low[0];
      T* row = at(plan.states.kv, i, k);
      for (int v = 0; v < width; ++v) row[v] = T(totals[v] = totals[v] * half * half + row[v]);
      T& z = at(plan.states.z, i)[k];
      z = T(z_total = z_total * half * half + z);
    }
  }
}

// DecayGradSum::advance() for a whole row of channels at a time.
template <class T, class Stored>
void sum_channel_grads(const Problem& problem, const Task& task, Range tokens, T* grads) {
  constexpr int kAhead = 8;  // tokens; a head's rows may lie too far apart to be foreseen
  const int width = problem.log_decay.width;
  const Rows& logs = problem.log_decay.rows;
  const Rows& results = problem.grad.log_decay;
  const bool is_raw = problem.raw_gates.has_decay();
  const HeadDecay<T> raw(problem, task.head);
  for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
    const auto* log = logs.at<Stored>(task.batch, task.head, token);
    T* row = results.at<T>(task.batch, task.head, token);
    const bool ignored = problem.mask.ignores(task.batch, token);
    write_row<T>(row, width, [&](int c) LINATTN_LAMBDA {
      const auto get = [&](const auto* from, const Rows& rows) LINATTN_LAMBDA {
        __builtin_prefetch(reinterpret_cast<const std::byte*>(from + c) + kAhead * rows.row_stride);
        return width - c < kLanes<T> ? load_some<T>(from + c, width - c) : load(from + c);
      };
      Vec<T> grad = load(grads + c);
      if (!ignored) {
        const Vec<T> gate = get(log, logs);
        grad = (is_raw ? raw.log_decay(gate, c) : gate) < kLowestLog<T> ? Vec<T>{} : grad;
      }
      store(grads + c, grad + get(row, results));
      return ignored ? Vec<T>{} : grad;
    });
  }
}

// Turns the terms of some tokens into gradients. `grads` starts as that of their first gate.
template <class T, class Rule>
void advance_decay_grads(const Problem& problem, const Task& task, Range tokens, T* grads) {
  if (problem.log_decay.width > 1) {
    return with_storage<T>(problem.log_decay.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      sum_channel_grads<T, Stored>(problem, task, tokens, grads);
    });
  }
  using Sum = DecayGradSum<T, Rule>;
  const Sum sum(problem, task);
  for (std::int64_t i = 0; i * Sum::kTokens < tokens.size(); ++i)
    sum.advance(tokens.slice(i, Sum::kTokens), 0, grads[0]);
}

template <class T, class Rule>
void sum_decay_grads(const Problem& problem, const Plan& plan, const Task& task) {
  if (!task) return;
  T grads[kMaxDim] = {};
  for (std::int64_t n = 0; n < span_count(task); ++n) {
    const Span span = nth_span(problem, plan, task, n);
    for (int k = 0; k < problem.log_decay.width; ++k)
      grads[k] = DecayGradSum<T, Rule>::first_grad(problem, plan, task, span, k);
    advance_decay_grads<T, Rule>(problem, task, span.tokens, grads);
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
