// The gradient of log_decay, on any back end.
//
// That of token t is a sum over the pairs of a write before t and a read from t on. So it is the
// one of token t - 1, less the pairs that t - 1 reads (q . dq), plus those that it writes (k . dk).
// The two gradient sweeps leave these terms in grad.log_decay, and the last pass sums them up. A
// token's pair with itself is in neither term: it does not decay, and would drown the others.
//
// Rounding errors pile up in such a sum, so it starts afresh at marks, a few hundred tokens apart,
// from the exact <dS, S>. The leading sweep stores its state at each mark, and the other takes the
// product with its own.
#pragma once

#include "core/gates.h"
#include "core/route.h"

namespace linattn {

// Whether this is the first of the two gradient sweeps.
LINATTN_INLINE bool leads(const Problem& problem, Sweep sweep) {
  return sweep == (problem.beta ? Sweep::kReverse : Sweep::kForward);
}

// Puts a token's q . dq or k . dk in its place in grad.log_decay.
template <class T>
LINATTN_INLINE void leave_term(const Problem& problem, Sweep sweep, T term, T& place) {
  if (sweep == Sweep::kForward) term = -term;
  place = leads(problem, sweep) ? term : place + term;
}

// The tokens from one mark to the next.
struct Span {
  Range tokens;
  std::int64_t mark;  // the entry for the state before them; Route::kNone if that state is zero
};

LINATTN_INLINE std::int64_t span_count(const Plan& plan, const Task& task) {
  return ceil_div(task.keys.size(), plan.mark_span);
}

// Inner marks are at least a span apart, so their tokens number them, also in a packed call.
LINATTN_INLINE Span span_of(const Problem& problem, const Plan& plan, const Task& task,
                            std::int64_t n) {
  const Range tokens = task.keys.piece(n, plan.mark_span);
  const std::int64_t inner = inner_marks(problem, plan);
  if (n != 0 || task.segment != 0) {
    return {tokens, plan.first_mark + task.batch * inner + tokens.begin / plan.mark_span - 1};
  }
  return {tokens, problem.initial.kv ? plan.first_mark + problem.batch * inner + task.sequence
                                     : Route::kNone};
}

// Calls sweep(tokens) on the tokens that a route reads. If `marked`, it does so span by span, and
// calls at_mark(entry) whenever the state is that of a mark.
template <class SweepTokens, class AtMark>
LINATTN_INLINE void for_each_span(const Problem& problem, const Plan& plan, const Route& route,
                                  bool marked, SweepTokens sweep, AtMark at_mark) {
  const bool forward = route.sweep == Sweep::kForward;
  const std::int64_t count = marked ? span_count(plan, route.task) : 1;
  for (std::int64_t n = 0; n < count; ++n) {
    const Span span = marked ? span_of(problem, plan, route.task, forward ? n : count - 1 - n)
                             : Span{route.read, Route::kNone};
    if (forward && span.mark >= 0) at_mark(span.mark);
    sweep(span.tokens);
    if (!forward && span.mark >= 0) at_mark(span.mark);
  }
}

// Turns one channel's terms into gradients, through a span.
template <class T>
class DecayGradSum {
 public:
  static constexpr int kTokens = 16;  // that are loaded before any is stored

  LINATTN_INLINE static T anchor(const Problem& problem, const Plan& plan, const Task& task,
                                 const Span& span, int channel) {
    if (span.mark < 0) return 0;
    const T* products = plan.decays.at<T>(span.mark, task.head);
    if (problem.log_decay.width != 1) return products[channel];
    T sum = 0;
    for (int k = 0; k < problem.key_dim; ++k) sum += products[k];
    return sum;
  }

  LINATTN_INLINE DecayGradSum(const Problem& problem, const Task& task)
      : problem_(problem),
        batch_(task.batch),
        log_decay_(problem, problem.log_decay, task.batch, task.head),
        first_(problem.grad.log_decay.at(task.batch, task.head)) {}

  // Takes up to kTokens. `grad` is the first one's gradient, and becomes that of the next.
  LINATTN_INLINE void advance(Range tokens, int channel, T& grad) const {
    T terms[kTokens] = {};
    bool resets[kTokens] = {};
    for (int i = 0; i < kTokens; ++i) {
      if (i >= tokens.size()) continue;
      terms[i] = at(tokens.begin + i, channel);
      resets[i] = log_decay_(tokens.begin + i, channel) < kLowestLog<T>;
    }
    for (int i = 0; i < kTokens; ++i) {
      if (i >= tokens.size()) continue;
      if (resets[i]) grad = 0;
      at(tokens.begin + i, channel) = problem_.mask.ignores(batch_, tokens.begin + i) ? 0 : grad;
      grad += terms[i];
    }
  }

 private:
  LINATTN_INLINE T& at(std::int64_t token, int channel) const {
    return reinterpret_cast<T*>(first_ + token * problem_.grad.log_decay.row_stride)[channel];
  }

  const Problem& problem_;
  std::int64_t batch_;
  GateReader<T> log_decay_;
  std::byte* first_;
};

}  // namespace linattn
