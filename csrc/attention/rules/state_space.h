// Mamba-2's rule: the additive one, with a step size that makes both the decay and the weight of
// the write. attention/state_space.h has its equations, and additive.h says what the members mean.
//
// The forward gradient sweep also gives d(gate). The reverse one gives dv and d(skip), and leaves
// each token's du . v in grad.state_space.dt. With a rate, the last pass completes that.
#pragma once

#include "attention/rules/additive.h"

namespace linattn::attention {

struct StateSpaceRule : AdditiveRule {
  LINATTN_INLINE static bool is_chosen(const Problem& problem) { return bool(problem.state_space); }

  static constexpr bool kIsBare = true;

  LINATTN_INLINE static bool decays(const Problem& /*problem*/) { return true; }

  // The problem as the passes take it. dt stands in for the decay's gates, and the terms of their
  // gradient are summed where the shares of the rate's will be.
  static Problem for_passes(Problem problem) {
    if (!problem.state_space.has_rate()) return problem;
    problem.log_decay = problem.state_space.dt;
    problem.grad.log_decay = problem.grad.state_space.rate;
    return problem;
  }

  // Only gate() also serves a call without a rate, whose decays are otherwise the additive rule's.
  template <class T>
  class Decays {
   public:
    static constexpr int kGradTokens = 4;

    struct Gate {
      T log = 0;
      TokenStep<T> step;
      T write_grad = 0;  // du . v
    };

    LINATTN_INLINE Decays(const Problem& problem, std::int64_t batch, int head)
        : problem_(problem),
          batch_(batch),
          head_(head),
          dt_(problem.state_space.dt, problem.mask, batch, head),
          steps_(problem.state_space, head) {}

    // An ignored token's is 0.
    LINATTN_INLINE Gate gate(std::int64_t token) const {
      if (problem_.mask.ignores(batch_, token)) return {};
      if (!problem_.state_space.has_rate()) {
        const GateReader<T> log_decay(problem_.log_decay, problem_.mask, batch_, head_);
        return {log_decay(token), {dt_(token), 1}};
      }
      const TokenStep<T> step = steps_(dt_(token));
      return {step.size * steps_.rate, step};
    }

    LINATTN_INLINE T operator()(std::int64_t token, int /*channel*/) const {
      return gate(token).log;
    }

    LINATTN_INLINE Gate for_grad(std::int64_t token, int /*channel*/) const {
      Gate found = gate(token);
      found.write_grad = dt_grad(token);
      return found;
    }

    LINATTN_INLINE void store_grad(std::int64_t token, const Gate& gate, T grad, T& to) const {
      const bool ignored = problem_.mask.ignores(batch_, token);
      dt_grad(token) = ignored ? 0 : steps_.dt_grad(gate.step, gate.write_grad, grad);
      to = grad * gate.step.size;
    }

   private:
    LINATTN_INLINE T& dt_grad(std::int64_t token) const {
      return problem_.grad.state_space.dt.at<T>(batch_, head_)[token];
    }

    const Problem& problem_;
    std::int64_t batch_;
    int head_;
    GateReader<T> dt_;
    HeadSteps<T> steps_;
  };

  template <class Visit>
  LINATTN_INLINE static void for_each_gate_grad(const Problem& problem, Visit visit) {
    const StateSpaceGrads& grads = problem.grad.state_space;
    visit(grads.dt, 1);
    if (grads.rate) visit(grads.rate, 1);
    if (grads.own) visit(grads.own, 1);
    if (grads.divisor) visit(grads.divisor, 1);
  }
};

}  // namespace linattn::attention
