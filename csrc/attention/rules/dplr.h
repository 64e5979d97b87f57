// Diagonal plus rank one, RWKV-7's rule: S <- exp(g) S + k v^T + b u^T, where u = S^T a is read
// before the decay. It has no feature map and no shared heads. additive.h says what the members
// mean.
//
// a_{t+1} reads the state that q_t reads. So this is the additive rule with two rows for each
// token:
//
//   row        query     key   value   upstream gradient
//   given      q_t       k_t   v_t     scale d(out)_t
//   fed back   a_{t+1}   b_t   u_t     du_{t+1}
//
// Both rows write, and then both read. What a fed-back row reads is the value of the next: u_{t+1}
// forward in time, and du_t in reverse. A segment opens with a lead-in, an empty token whose
// a_{t+1} is the segment's first. None of the four pairs within a token decays, so the decay's
// gradient leaves them all out (decay_grad.h).
//
// The backward pass rebuilds u, sweeps in reverse for du, dv, dk and db, and forward for dq and da.
#pragma once

#include <array>

#include "attention/pass.h"
#include "attention/problem.h"

namespace linattn::attention {

struct DplrRule {
  LINATTN_INLINE static bool is_chosen(const Problem& problem) { return bool(problem.low_rank); }

  static constexpr bool kErases = true;
  static constexpr bool kIsBare = false;
  static constexpr int kWrites = 2;

  LINATTN_INLINE static bool decays(const Problem& /*problem*/) { return true; }

  static constexpr std::array kBackwardPasses{Pass::kResiduals, Pass::kKeyGrad, Pass::kQueryGrad};

  // Whether a token of a segment is loaded. All others are zeros.
  LINATTN_INLINE static bool is_live(const Problem& problem, std::int64_t batch, Range segment,
                                     std::int64_t token) {
    return segment.begin <= token && token < segment.end && !problem.mask.ignores(batch, token);
  }

  template <class Visit>
  static void for_each_scratch(Problem& problem, Visit visit) {
    Gradients& grad = problem.grad;
    if (problem.dtype == state_dtype(problem.dtype) && problem.value_dim <= problem.key_dim) {
      // The last sweep reads each row of these just before it stores its own results there.
      grad.residuals = grad.query;
      grad.residual_grads = grad.low_rank.a;
    } else {
      visit(grad.residuals, problem.value_dim);
      visit(grad.residual_grads, problem.value_dim);
    }
  }

  template <class Visit>
  LINATTN_INLINE static void for_each_gate_grad(const Problem& /*problem*/, Visit /*visit*/) {}
};

}  // namespace linattn::attention
