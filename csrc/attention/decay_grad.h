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
// Rounding errors pile up in such a sum, so it restarts at checkpoints from dg = <dS, S>. The first
// sweep stores its state at each checkpoint, and the second takes the product with its own.
#pragma once

#include "attention/route.h"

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

// The tokens from one checkpoint to the next.
struct Span {
  Range tokens;
  std::int64_t checkpoint;  // the entry for the state before them; Route::kNone if that is zero
};

LINATTN_INLINE std::int64_t span_count(const Plan& plan, const Task& task) {
  return ceil_div(task.keys.size(), plan.checkpoint_interval);
}

LINATTN_INLINE Span span_of(const Problem& problem, const Plan& plan, const Task& task,
                            std::int64_t n) {
  const Range tokens = task.keys.slice(n, plan.checkpoint_interval);
  const std::int64_t inner = inner_checkpoints(problem, plan);
  if (n != 0 || task.segment != 0) {
    return {tokens, plan.first_checkpoint + task.batch * inner +
                        tokens.begin / plan.checkpoint_interval - 1};
  }
  return {tokens, problem.initial.kv ? plan.first_checkpoint + problem.batch * inner + task.sequence
                                     : Route::kNone};
}

// Calls sweep(tokens) on the tokens that a route reads. With `checkpoints`, it does so span by
// span, and calls at_checkpoint(entry) whenever the state is that of a checkpoint.
template <class SweepTokens, class AtCheckpoint>
LINATTN_INLINE void for_each_span(const Problem& problem, const Plan& plan, const Route& route,
                                  bool checkpoints, SweepTokens sweep, AtCheckpoint at_checkpoint) {
  const bool forward = route.sweep == Sweep::kForward;
  const std::int64_t count = checkpoints ? span_count(plan, route.task) : 1;
  for (std::int64_t n = 0; n < count; ++n) {
    const Span span = checkpoints ? span_of(problem, plan, route.task, forward ? n : count - 1 - n)
                                  : Span{route.read, Route::kNone};
    if (forward && span.checkpoint >= 0) at_checkpoint(span.checkpoint);
    sweep(span.tokens);
    if (!forward && span.checkpoint >= 0) at_checkpoint(span.checkpoint);
  }
}

// Turns one channel's terms into gradients, through a span.
template <class T>
class DecayGradSum {
 public:
  static constexpr int kTokens = 16;  // that are loaded before any is stored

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
        log_decay_(problem.log_decay_of<T>(task.batch, task.head)),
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

}  // namespace linattn::attention
