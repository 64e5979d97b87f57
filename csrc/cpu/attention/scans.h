// The passes that run along the segments' sums and along the gates.
#pragma once

#include "attention/decay_grad.h"
#include "cpu/attention/kernels.h"
#include "cpu/tiles/exp.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// totals[k] = the sum of channel k's log decays, for as many channels as there are.
template <class T>
void total_log_decays(const Problem& problem, const Task& task, Range tokens, double* totals) {
  const auto log_decay = problem.log_decay_of<T>(task.batch, task.head);
  const int width = problem.log_decay.width;
  for (int k = 0; k < width; ++k) totals[k] = 0;
  for (std::int64_t token = tokens.begin; width != 0 && token < tokens.end; ++token) {
    for (int k = 0; k < width; ++k) totals[k] += log_decay(token, k);
  }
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
void scan(const Problem& problem, const Plan& plan, const Task& task) {
  if (!task || task.segment != 0) return;
  const int size = problem.key_dim * (problem.value_dim + 1);
  for (int i = 1; i < task.sums(problem.causal); ++i) {
    const T* before = plan.states.kv.at<T>(task.first_entry + i - 1, task.head);
    T* entry = plan.states.kv.at<T>(task.first_entry + i, task.head);
    if (!problem.log_decay) {
      for (int e = 0; e < size; ++e) entry[e] += before[e];
      continue;
    }
    T* decays = plan.decays.at<T>(task.first_entry + i, task.head);
    for (int k = 0; k < problem.log_decay.width; ++k) decays[k] = exp_of<T>(splat(decays[k]))[0];
    for (int e = 0; e < size; ++e) entry[e] += before[e] * decays[decay_channel(problem, e)];
  }
}

template <class T>
void sum_decay_grads(const Problem& problem, const Plan& plan, const Task& task) {
  if (!task) return;
  using Sum = DecayGradSum<T>;
  const Sum sum(problem, task);
  const int width = problem.log_decay.width;
  T grads[kMaxDim];
  for (std::int64_t n = 0; n < span_count(task); ++n) {
    const Span span = nth_span(problem, plan, task, n);
    for (int k = 0; k < width; ++k) grads[k] = Sum::first_grad(problem, plan, task, span, k);
    for (std::int64_t i = 0; i * Sum::kTokens < span.tokens.size(); ++i) {
      for (int k = 0; k < width; ++k) sum.advance(span.tokens.slice(i, Sum::kTokens), k, grads[k]);
    }
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
