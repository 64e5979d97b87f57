// Raw gates: the delta rule's log decay and beta, formed from a layer's projections as a kernel
// loads them. Problem::log_decay then holds a, and Problem::beta holds b. With x = a + dt_bias and
// rate = exp(A_log):
//
//   log decay = -rate softplus(x),  or  lower_bound sigmoid(rate x)
//   beta = largest_beta sigmoid(b)
//
// The backward sweeps give the gradients of the log decay and of beta, as in any call. A finishing
// pass takes those back to a, b, A_log and dt_bias.
#pragma once

#include "base/gates.h"
#include "base/silu.h"
#include "base/step_size.h"

namespace linattn::attention {

enum class DecayForm : std::uint8_t { kLog, kSoftplus, kBounded };

// log_rate and bias are [1, H, 1, width]: their strides along the batch and the tokens are 0.
struct RawGates {
  Gates log_rate;  // A_log, optional; of width 1
  Gates bias;      // dt_bias, optional; of the decay's width
  double lower_bound = 0;
  DecayForm decay = DecayForm::kLog;
  std::uint8_t largest_beta = 0;  // 1 or 2, or 0 if beta is not raw

  LINATTN_INLINE bool has_decay() const { return decay != DecayForm::kLog; }
  LINATTN_INLINE bool has_beta() const { return largest_beta != 0; }
  LINATTN_INLINE explicit operator bool() const { return has_decay() || has_beta(); }
};

// What the finishing pass stores, each in the shape and the dtype of its operand. Those of a gate
// that is not raw are absent. It adds up the output heads that share a value head.
struct RawGateTotals {
  Gates a;
  Gates b;
  Gates log_rate;
  Gates bias;
};

// exp(-|x|) of a single number. A back end with vectors passes its own in place of this.
struct ScalarTail {
  template <class T>
  LINATTN_INLINE T operator()(T x) const {
    return tail_of(x);
  }
};

// A gate, and its slope with respect to the projection. Lanes is T or a vector of T.
template <class Lanes>
struct SlopedGate {
  Lanes value{};
  Lanes slope{};
};

// largest sigmoid(x), given tail = exp(-|x|).
template <class T, class Lanes>
LINATTN_INLINE SlopedGate<Lanes> scaled_sigmoid(T largest, Lanes x, Lanes tail) {
  return {largest * sigmoid_from(x, tail), largest * tail / ((1 + tail) * (1 + tail))};
}

// A gradient times a slope. It is 0 if the gradient is, since an ignored token's gates may be NaN.
template <class Lanes>
LINATTN_INLINE Lanes chained(Lanes grad, Lanes slope) {
  return grad == 0 ? Lanes{} : grad * slope;
}

// One head's raw decay, as a function of x = a + dt_bias. It does not look at the mask.
template <class T>
class RawDecay {
 public:
  LINATTN_INLINE RawDecay(const RawGates& gates, int head)
      : gates_(gates), rate_(exp_of(gates.log_rate.of_head<T>(head))) {}

  template <class Lanes, class Tail = ScalarTail>
  LINATTN_INLINE SlopedGate<Lanes> operator()(Lanes x, Tail tail_at = {}) const {
    if (gates_.decay == DecayForm::kBounded) {
      x *= rate_;
      const SlopedGate<Lanes> gate = scaled_sigmoid(T(gates_.lower_bound), x, tail_at(x));
      return {gate.value, gate.slope * rate_};
    }
    const Lanes tail = tail_at(x);
    return {-rate_ * softplus_from<T>(x, tail / (2 + tail)), -rate_ * sigmoid_from(x, tail)};
  }

  // One gate's share of A_log's gradient, given the gradient of its log decay.
  template <class Lanes>
  LINATTN_INLINE Lanes log_rate_grad(Lanes x, SlopedGate<Lanes> gate, Lanes grad) const {
    return gates_.decay == DecayForm::kBounded ? chained(chained(grad, gate.slope), x)
                                               : chained(grad, gate.value);
  }

 private:
  const RawGates& gates_;
  T rate_;
};

// One head's log decays, raw or not. An ignored token's are 0, as are those of a call without any.
template <class T>
class DecayReader {
 public:
  LINATTN_INLINE DecayReader(const Gates& stored, const RawGates& raw, const Mask& mask,
                             std::int64_t batch, int head)
      : stored_(stored, mask, batch, head), raw_(raw), head_(head) {}

  LINATTN_INLINE T operator()(std::int64_t token, int channel = 0) const {
    const T stored = stored_(token, channel);
    if (!raw_.has_decay() || !stored_.has(token)) return stored;
    return RawDecay<T>(raw_, head_)(stored + raw_.bias.of_head<T>(head_, channel)).value;
  }

 private:
  GateReader<T> stored_;
  const RawGates& raw_;
  int head_;
};

// One head's betas, raw or not. An ignored token's is 0.
template <class T>
class BetaReader {
 public:
  LINATTN_INLINE BetaReader(const Gates& stored, const RawGates& raw, const Mask& mask,
                            std::int64_t batch, int head)
      : stored_(stored, mask, batch, head), raw_(raw) {}

  LINATTN_INLINE T operator()(std::int64_t token) const {
    const T stored = stored_(token);
    return raw_.has_beta() && stored_.has(token) ? raw_.largest_beta * sigmoid(stored) : stored;
  }

 private:
  GateReader<T> stored_;
  const RawGates& raw_;
};

}  // namespace linattn::attention
