// The operands of Mamba-2's state space and of weighted writes, and their algebra for one token, on
// any back end.
//
// The query is C, the key is B and the value is x. The call is causal, with a scale of 1 and
// neither a feature map nor a normaliser:
//
//   step = limited(softplus(dt + bias))          S <- exp(step rate) S + k (step v)^T
//   y = S^T q + skip v                           out = y silu(gate)
//
// With dy = d(out) silu(gate), du = dS^T k, and dg the gradient of the log decay:
//
//   dv = step du + skip dy          d(dt) = slope (du . v + dg rate)
//   d(skip) = sum of dy v           d(rate) = sum of dg step
//   d(gate) = d(out) y silu'(gate)
//
// A call without a rate has *weighted writes*: its step is dt itself, Problem::log_decay is its
// decay, and it may have a scale. With *own weights*, each `rank` positions of a sequence are one
// token, and must fill it. A position i reads all writes j of its own token under those weights,
// without decay. The sums below are over such pairs, which S and du then leave out:
//
//   out_i = scale (S^T q_i + sum_j own_j (q_i . k_j) v_j)
//   dv_j = step_j du_j + scale own_j sum_i (q_i . k_j) dy_i
//   d(own_j) = scale sum_i (q_i . k_j) (dy_i . v_j)
//
// In place of own weights it may have a *divisor* for each output:
//
//   out = scale S^T q / divisor          dy = d(out) / divisor
//   d(divisor) = -(q . dq) / divisor
//
// Each row of an ignored token may hold NaN, and so may its d(out). All of its results are 0.
#pragma once

#include "base/gates.h"
#include "base/silu.h"
#include "base/step_size.h"

namespace linattn::attention {

inline constexpr int kMaxRank = 16;  // every kernel's chunks are multiples of it

// rate, bias and skip are [1, H, 1, width]: their strides along the batch and the tokens are 0.
struct StateSpace {
  Gates dt;
  Gates rate;  // A, or log(-A) if rate_is_log
  Gates bias;  // optional
  StepSize step_size;
  Gates skip;  // D, optional; of width 1 or V
  Rows gate;   // z, optional; like the output
  bool rate_is_log = false;
  Gates own = {};      // optional, without a rate; not in a step
  Gates divisor = {};  // optional, without a rate and without own weights
  int rank = 1;        // a power of two; only own weights take another

  LINATTN_INLINE explicit operator bool() const { return bool(dt); }

  // Whether the step size makes the decay too.
  LINATTN_INLINE bool has_rate() const { return bool(rate); }

  // What the divisor multiplies an output by, or 1. The token must not be ignored.
  template <class T>
  LINATTN_INLINE T inverse_divisor(std::int64_t batch, int head, std::int64_t token) const {
    return divisor ? 1 / divisor.read<T>(divisor.rows.at(batch, head, token)) : 1;
  }

  // One head's A, which is never -inf.
  template <class T>
  LINATTN_INLINE T rate_of(int head) const {
    const T stored = rate.of_head<T>(head);
    return greater(rate_is_log ? -exp_of(stored) : stored, kVeryLow<T>);
  }

  // D for one value channel, or 0 if the call has none.
  template <class T>
  LINATTN_INLINE T skip_of(int head, int channel) const {
    return skip.of_head<T>(head, skip.width == 1 ? 0 : channel);
  }
};

// Results of the backward pass, all but `gate` in the state dtype. The caller sums `dt` for the
// bias's gradient, `rate` for A's and `skip` for D's.
struct StateSpaceGrads {
  Rows dt;    // [B, H, T, 1], dense along the tokens
  Rows rate;  // likewise, if the call has a rate: each token's dg step
  Rows skip;  // [B, H, shares, V] of zeros, if the call has D; the back end says how many shares
  Rows gate;  // like the output, if the call has z
  Rows own = {};      // like dt, if the call has own weights
  Rows divisor = {};  // likewise
};

// The gradients that those come to, each in the shape and the dtype of its operand.
struct StateSpaceTotals {
  Gates dt;
  Gates rate;
  Gates bias;
  Gates skip;
};

// A token's step size, and its slope with respect to dt. Lanes is T or a vector of T.
template <class Lanes>
struct TokenStep {
  Lanes size{};
  Lanes slope{};
};

// One head's rate and bias, and what they make of a token's dt. It does not look at the mask.
template <class T>
class HeadSteps {
 public:
  LINATTN_INLINE HeadSteps(const StateSpace& space, int head)
      : rate(space.rate_of<T>(head)),
        bias(space.bias.of_head<T>(head)),
        step_size_(space.step_size) {}

  // `tail` is exp(-|dt + bias|). Only softplus needs it.
  template <class Lanes>
  LINATTN_INLINE TokenStep<Lanes> operator()(Lanes dt, Lanes tail) const {
    Lanes size = dt + bias;
    Lanes slope = 1 - Lanes{};
    if (step_size_.softplus) {
      slope = sigmoid_from(size, tail);
      size = softplus_from<T>(size, tail / (2 + tail));
    }
    return {step_size_.limited<T>(size), step_size_.through_limits<T>(size, slope)};
  }

  LINATTN_INLINE TokenStep<T> operator()(T dt) const { return (*this)(dt, tail_of(dt + bias)); }

  // The gradient of dt, given du . v and dg.
  template <class Lanes>
  LINATTN_INLINE Lanes dt_grad(TokenStep<Lanes> step, Lanes write_grad, Lanes decay_grad) const {
    return step.slope * (write_grad + decay_grad * rate);
  }

  T rate;  // the log decay is the step size times this
  T bias;

 private:
  const StepSize& step_size_;
};

}  // namespace linattn::attention
