// The gates that are one number for a token: its log decay, and the weight of its write.
#pragma once

#include <cfloat>

#include "cuda/attention/gated/raw_decay.cuh"
#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

// A gate whose load has started. Reading it later hides the latency.
struct PendingGate {
  std::uint32_t bits = 0;

  // `first` is the head's gate for token 0.
  LINATTN_DEVICE static PendingGate load(const Gates& gates, const std::byte* first,
                                         std::int64_t token) {
    const std::byte* at = first + token * gates.rows.row_stride;
    if (gates.dtype == DType::kFloat32) return {*reinterpret_cast<const std::uint32_t*>(at)};
    return {*reinterpret_cast<const std::uint16_t*>(at)};
  }

  LINATTN_DEVICE float read(const Gates& gates) const {
    if (gates.dtype == DType::kFloat16) return unpack<DType::kFloat16>(bits, 0);
    return __uint_as_float(gates.dtype == DType::kFloat32 ? bits : bits << 16);
  }
};

struct PendingGates {
  PendingGate decay;
  PendingGate weight;  // or Mamba-2's dt
  PendingGate third;   // the own weight or the divisor
};

struct TokenGates {
  float log_decay = 0;  // 0 also under a decay per channel
  float weight = 0;     // of the write: beta, or under the additive rule 1, or Mamba-2's step size
  float slope = 0;      // of that step size, with respect to dt
  float own = 0;        // the weight with which its own token reads that write, if none erases
  float read = 1;       // the factor of its output: its divisor's inverse, or 1

  // The log decay to base 2. One that underflows counts as one that just does, so that -inf is an
  // ordinary gate in sums and differences.
  LINATTN_DEVICE float log2_decay() const { return greater(log_decay * kLog2E, -200.0F); }
};

// Reads one head's TokenGates in one row of the batch.
template <class V>
class TokenGateReader {
 public:
  LINATTN_DEVICE TokenGateReader(const Problem& problem, std::int64_t batch, int head)
      : problem_(problem), steps_(problem.state_space, head) {
    if (problem.log_decay.width == 1) first_decay_ = problem.log_decay.rows.at(batch, head);
    if (weights()) first_weight_ = weights().rows.at(batch, head);
    if (has_third()) first_third_ = thirds().rows.at(batch, head);
    if (has_raw_decay()) {
      raw_decay_ = FastDecay::of(problem.raw_gates, head);
      raw_bias_ = problem.raw_gates.bias.of_head<float>(head);
    }
  }

  LINATTN_DEVICE PendingGates load(std::int64_t token, bool exists) const {
    PendingGates pending;
    if (exists && first_decay_ != nullptr)
      pending.decay = PendingGate::load(problem_.log_decay, first_decay_, token);
    if (exists && first_weight_ != nullptr)
      pending.weight = PendingGate::load(weights(), first_weight_, token);
    if (exists && has_third()) pending.third = PendingGate::load(thirds(), first_third_, token);
    return pending;
  }

  // A token that is absent or ignored neither decays nor writes.
  LINATTN_DEVICE TokenGates read(const PendingGates& pending, bool is_live) const {
    TokenGates gates{pending.decay.read(problem_.log_decay),
                     first_weight_ != nullptr ? pending.weight.read(weights()) : 1};
    if (V::kTakesStateSpace && problem_.state_space.has_rate()) {
      const TokenStep<float> step = steps_(gates.weight);
      gates = {step.size * steps_.rate, step.size, step.slope};
    }
    if (V::kTakesRawGates && problem_.raw_gates) form(gates);
    gates.own = gates.weight;
    if (has_third()) {
      const float third = pending.third.read(thirds());
      if (problem_.state_space.own) gates.own = third;
      if (problem_.state_space.divisor) gates.read = ptx::reciprocal(third);
    }
    return is_live ? gates : TokenGates{};
  }

  // Mamba-2's A.
  LINATTN_DEVICE float rate() const { return steps_.rate; }

 private:
  // Replaces a and b with the gates that they stand for.
  LINATTN_DEVICE void form(TokenGates& gates) const {
    const RawGates& raw = problem_.raw_gates;
    if (has_raw_decay())
      raw_decay_.with_form(
          raw, [&](auto decay) { gates.log_decay = decay(gates.log_decay + raw_bias_); });
    if (raw.has_beta())
      gates.weight = static_cast<float>(raw.largest_beta) * fast_sigmoid(gates.weight);
  }

  LINATTN_DEVICE bool has_third() const { return V::kTakesStateSpace && thirds(); }
  LINATTN_DEVICE const Gates& thirds() const {
    const StateSpace& space = problem_.state_space;
    return space.own ? space.own : space.divisor;
  }
  LINATTN_DEVICE bool has_raw_decay() const {
    return V::kTakesRawGates && problem_.raw_gates.has_decay() && problem_.log_decay.width == 1;
  }
  LINATTN_DEVICE const Gates& weights() const {
    return V::kTakesStateSpace ? problem_.state_space.dt : DeltaRule::betas(problem_);
  }

  const Problem& problem_;
  HeadSteps<float> steps_;
  FastDecay raw_decay_ = {};
  float raw_bias_ = 0;
  const std::byte* first_decay_ = nullptr;
  const std::byte* first_weight_ = nullptr;
  const std::byte* first_third_ = nullptr;
};

// Whether two rows of a tile are positions of one token; see attention/state_space.h.
LINATTN_DEVICE bool is_own_pair(const Problem& problem, int row, int column) {
  return (row ^ column) < problem.state_space.rank;
}

// A whole chunk's decay. A weak one meets the state thousands of times, and exp2 would be off in
// the same direction each time.
LINATTN_DEVICE float chunk_decay(float log2) {
  const float log = log2 * (1 / kLog2E);
  return magnitude(log) < 0x1p-8F ? 1 + log * (1 + log / 2) : ptx::exp2(log2);
}

// What "l2norm" multiplies a row by, given the sum of its squares. It is 0 if that has overflowed.
LINATTN_DEVICE float inverse_norm(float squares) {
  return ptx::reciprocal_sqrt(squares + static_cast<float>(kL2NormEps));
}

// Under "l2norm", a product of two rows can only overflow if a norm has, whose factor is then 0.
// Such a product counts as 0. A NaN in an input still comes through in its factor.
LINATTN_DEVICE bool has_overflowed(float product) { return !(std::fabs(product) <= FLT_MAX); }

LINATTN_DEVICE Floats without_overflow(const Floats& products) {
  return Floats::of([&](int e) { return has_overflowed(products[e]) ? 0 : products[e]; });
}

}  // namespace linattn::cuda::attention::gated
