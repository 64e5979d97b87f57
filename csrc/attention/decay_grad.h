// The gradient of log_decay, on any back end.
//
// Gate t decays every pair of a write before t and a read from t on. From t to t + 1 the pairs that
// token t reads leave that set, and those that it writes enter it:
//
//   dg[t + 1] = dg[t] - q_t . dq_t + k_t . dk_t
//
// The two gradient sweeps add up these terms in grad.log_decay, and a last pass takes their running
// sum. A token's pair with itself is in neither term: it does not decay, and would drown the
// others.
//
// Rounding errors pile up in such a sum, so it restarts in each span from dg = <dS, S>. The first
// sweep stores its state there as a checkpoint, and the second takes the product with its own.
#pragma once

#include "attention/spans.h"

namespace linattn::attention {

// A token's terms once a sweep has added its own: q . dq forward, or k . dk in reverse. Only the
// second sweep calls so_far(), for what the first has stored.
template <class Lanes, class Load>
LINATTN_INLINE Lanes with_decay_term(const Plan& plan, Sweep sweep, Lanes term, Load so_far) {
  if (sweep == Sweep::kForward) term = -term;
  return sweep == plan.first_gradient_sweep ? term : so_far() + term;
}

template <class T>
LINATTN_INLINE void add_decay_term(const Plan& plan, Sweep sweep, T term, T& terms) {
  terms = with_decay_term(plan, sweep, term, [&]() LINATTN_LAMBDA { return terms; });
}

// The n-th span of a task with decay.
LINATTN_INLINE Span nth_span(const Problem& problem, const Plan& plan, const Task& task,
                             std::int64_t n) {
  return span_around(problem, plan, task, task.keys.begin + n * kSpan);
}

LINATTN_INLINE std::int64_t span_count(const Task& task) {
  return ceil_div(task.keys.size(), kSpan);
}

// Turns one channel's terms into gradients, through a span.
template <class T, class Rule>
class DecayGradSum {
  using Decays = typename Rule::template Decays<T>;

 public:
  static constexpr int kTokens = Decays::kGradTokens;  // that are loaded before any is stored

  // The gradient of the span's first gate.
  LINATTN_INLINE static T first_grad(const Problem& problem, const Plan& plan, const Task& task,
                                     const Span& span, int channel) {
    if (span.checkpoint < 0) return 0;
    const T* products = plan.decays.at<T>(span.checkpoint, task.head);
    if (problem.log_decay.width != 1) return products[channel];
    T sum = 0;
    for (int k = 0; k < problem.key_dim; ++k) sum += products[k];
    return sum;
  }

  LINATTN_INLINE DecayGradSum(const Problem& problem, const Task& task)
      : problem_(problem),
        batch_(task.batch),
        decays_(problem, task.batch, task.head),
        first_(problem.grad.log_decay.at(task.batch, task.head)) {}

  // Takes up to kTokens. `grad` is the first one's gradient, and becomes that of the next.
  LINATTN_INLINE void advance(Range tokens, int channel, T& grad) const {
    T terms[kTokens] = {};
    typename Decays::Gate gates[kTokens] = {};
    for (int i = 0; i < kTokens; ++i) {
      if (i >= tokens.size()) continue;
      terms[i] = at(tokens.begin + i, channel);
      gates[i] = decays_.for_grad(tokens.begin + i, channel);
    }
    for (int i = 0; i < kTokens; ++i) {
      if (i >= tokens.size()) continue;
      const std::int64_t token = tokens.begin + i;
      if (gates[i].log < kLowestLog<T>) grad = 0;
      decays_.store_grad(token, gates[i], problem_.mask.ignores(batch_, token) ? 0 : grad,
                         at(token, channel));
      grad += terms[i];
    }
  }

 private:
  LINATTN_INLINE T& at(std::int64_t token, int channel) const {
    return reinterpret_cast<T*>(first_ + token * problem_.grad.log_decay.row_stride)[channel];
  }

  const Problem& problem_;
  std::int64_t batch_;
  Decays decays_;
  std::byte* first_;
};

}  // namespace linattn::attention
