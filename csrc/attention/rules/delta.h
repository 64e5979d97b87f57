// The delta rule: after the decay, S <- S + phi(k) u^T, with u = beta r and the residual
// r = v - S^T phi(k). additive.h says what the members mean.
//
// In reverse, du = dS^T phi(k) and dv = beta du, and the token then writes (phi(k), -dv) into dS.
// So the backward pass rebuilds the residuals, sweeps in reverse for dv, and last sweeps forward,
// where both d(out) and -dv read the state.
#pragma once

#include <array>

#include "attention/pass.h"
#include "attention/problem.h"

namespace linattn::attention {

struct DeltaRule {
  LINATTN_INLINE static bool is_chosen(const Problem& problem) { return bool(problem.beta); }

  static constexpr bool kErases = true;
  static constexpr bool kIsBare = false;
  static constexpr int kWrites = 1;

  LINATTN_INLINE static bool decays(const Problem& /*problem*/) { return true; }

  static constexpr std::array kBackwardPasses{Pass::kResiduals, Pass::kKeyGrad, Pass::kQueryGrad};

  LINATTN_INLINE static const Gates& betas(const Problem& problem) { return problem.beta; }
  LINATTN_INLINE static const Rows& beta_grads(const Problem& problem) { return problem.grad.beta; }

  template <class T>
  LINATTN_INLINE static BetaReader<T> beta_of(const Problem& problem, std::int64_t batch,
                                              int head) {
    return {problem.beta, problem.raw_gates, problem.mask, batch, head};
  }

  // What a decode step writes in place of v, given recalled = S^T phi(k).
  template <class T>
  struct Write {
    T beta;

    template <class Lanes>
    LINATTN_INLINE Lanes operator()(Lanes value, Lanes recalled) const {
      return (value - recalled) * beta;
    }
  };

  template <class Visit>
  static void for_each_scratch(Problem& problem, Visit visit) {
    Gradients& grad = problem.grad;
    visit(grad.residuals, problem.value_dim);
    if (problem.dtype == state_dtype(problem.dtype)) {  // the results themselves serve
      grad.unrounded_value = grad.value;
      grad.partial_key = grad.key;
    } else {
      visit(grad.unrounded_value, problem.value_dim);
      visit(grad.partial_key, problem.key_dim);
    }
  }

  template <class Visit>
  LINATTN_INLINE static void for_each_gate_grad(const Problem& problem, Visit visit) {
    visit(problem.grad.beta, 1);
  }
};

}  // namespace linattn::attention
