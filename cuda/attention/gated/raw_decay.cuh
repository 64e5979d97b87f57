// The raw decay of attention/raw_gates.h in a few instructions and no division, for half precision.
#pragma once

#include "attention/problem.h"
#include "cuda/tiles/fragments.cuh"
#include "cuda/tiles/packs.cuh"

namespace linattn::cuda::attention::gated {

using namespace linattn::attention;

// Within 7e-5 of softplus(x), relative to it however small it is. The polynomial is the best of its
// degree for log(1 + tail) / tail on [0, 1].
LINATTN_DEVICE float fast_softplus(float x) {
  const float tail = ptx::exp2(-kLog2E * std::fabs(x));
  const float ratio =
      1 + tail * (-0.49777448F + tail * (0.30922467F + tail * (-0.1613629F + tail * 0.043106185F)));
  return std::fmax(x, 0.0F) + tail * ratio;
}

// One head's log decay, as a function of x = a + dt_bias. Both forms make 0 of x = -inf.
struct FastDecay {
  float rate;  // exp(A_log), but never 0 or infinite

  LINATTN_DEVICE static FastDecay of(const RawGates& gates, int head) {
    const float log2 = gates.log_rate.of_head<float>(head) * kLog2E;
    return {ptx::exp2(log2 < -125 ? -125 : log2 > 127 ? 127 : log2)};
  }

  // Calls visit(form), where form(x) is the log decay. So a loop in `visit` has no branch.
  template <class Visit>
  LINATTN_DEVICE void with_form(const RawGates& gates, Visit visit) const {
    if (gates.decay == DecayForm::kBounded) {
      const auto bound = static_cast<float>(gates.lower_bound);
      visit([&](float x) { return bound * fast_sigmoid(rate * x); });
    } else {
      visit([&](float x) { return -rate * fast_softplus(x); });
    }
  }
};

template <class V>
LINATTN_DEVICE bool has_raw_channels(const Problem& problem) {
  return V::kTakesRawGates && problem.raw_gates.has_decay() && problem.log_decay.width > 1;
}

// A raw decay per channel, with each channel's dt_bias. It lies in shared memory.
template <int kChannels>
struct ChannelDecays {
  alignas(16) float biases[kChannels];  // never infinite, so that a = -inf gives x = -inf
  FastDecay decay;

  // By `threads` threads, of which this is number `thread`. A barrier must follow.
  LINATTN_DEVICE void fill(const RawGates& gates, int head, int thread, int threads) {
#pragma unroll 1
    for (int k = thread; k < kChannels; k += threads) {
      const float bias = k < gates.bias.width ? gates.bias.of_head<float>(head, k) : 0;
      biases[k] = bias > -kVeryLow<float> ? -kVeryLow<float> : bias;
    }
    if (thread == 0) decay = FastDecay::of(gates, head);
  }

  // Turns eight neighbouring channels of a, from `first` on, into log decays, in each of the rows.
  template <int kRows>
  LINATTN_DEVICE void apply(const RawGates& gates, int first, Floats (&rows)[kRows]) const {
    const auto* packs = reinterpret_cast<const Pack<float>*>(biases + first);
    const Pack<float> own[2] = {packs[0], packs[1]};
    const FastDecay held = decay;
    held.with_form(gates, [&](auto form) {
#pragma unroll
      for (Floats& row : rows)
        row = Floats::of([&](int e) { return form(row[e] + own[e / 4][e % 4]); });
    });
  }
};

}  // namespace linattn::cuda::attention::gated
