// A head's gates within a span, and their gradients. Each function is run by one warp, whose lanes
// take two neighbouring tokens each.
//
// Gate t decays every pair of a write before t and a read from t on. What came before the span
// writes through S, and what comes after it reads through dS. A pair's term is its product times
// that product's gradient. So
//
//   dg[t] = gamma_last <S, dS> + sum_{i >= t} (reads_i - writes_i) + sum_{j < t} late_writes_j
//
// reads_i has the terms in which token i reads S or an earlier token, writes_i those in which a
// later token reads i, and late_writes_j that in which dS reads j. A pair that lies wholly from t
// on is the same float32 number in both reads and writes.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::raw {

// A head's gates on their way from memory.
struct PendingGates {
  TokenGateReader::Pending tokens[2];
  std::uint8_t is_ignored[2];
  std::uint8_t has_remainders;
};

template <class V>
LINATTN_DEVICE PendingGates load_gates(const GradientWork& work, const Span& span, int head) {
  const TokenGateReader reader(work.problem, span.batch, head);
  PendingGates pending = {};
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const std::int64_t token = span.tokens.begin + 2 * reread::lane() + n;
    pending.tokens[n] = reader.load(token, token < span.tokens.end);
    pending.is_ignored[n] =
        token >= span.tokens.end || work.problem.mask.ignores(span.batch, token);
  }
  if (V::kRemainders && work.has_remainders) {
    pending.has_remainders =
        *own_row<std::uint8_t>(work.has_remainders, span.batch, head, span.slot(kSpan));
  }
  return pending;
}

// Fills the HeadGates of the block's head with this index.
template <class V>
LINATTN_DEVICE void publish_gates(const Problem& problem, int index, const PendingGates& pending) {
  constexpr float kRounder = 0x1.8p15F;  // adding it rounds to a multiple of 2^-8
  auto& memory = GradientMemory<V>::get();
  const int head = memory.first_head + index;
  const int first_row = 2 * reread::lane();
  const TokenGateReader reader(problem, memory.span.batch, head);
  const HeadSteps<float> steps(problem.state_space, head);
  const float skip = V::kErases ? 0 : problem.state_space.skip_of<float>(head, 0);

  HeadGates& to = memory.gates(index);
  float high[2];
  float low[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const bool is_live = pending.is_ignored[n] == 0;
    const TokenGates gates = reader.read(pending.tokens[n], is_live);
    high[n] = (gates.log2_decay() + kRounder) - kRounder;
    low[n] = gates.log2_decay() - high[n];
    to.betas[first_row + n] = gates.weight;
    const unsigned has_grad = __ballot_sync(~0U, is_live && !(gates.log_decay < kLowestLog<float>));
    if (first_row == 0) to.decay_has_grad[n] = has_grad;
    if (!V::kErases && problem.state_space) {
      const float dt = pending.tokens[n].decay.read(problem.state_space.dt);
      to.slopes[first_row + n] = is_live ? steps(dt).slope : 0;
    }
  }
  const auto store_sums = [&](float* sums, const float (&own)[2]) {
    const float first = LaneSums::of(own[0] + own[1]).before + own[0];
    sums[first_row] = first;
    sums[first_row + 1] = first + own[1];
  };
  store_sums(to.high, high);
  store_sums(to.low, low);
  if (first_row != 0) return;
  to.rate = steps.rate;
  to.skip = skip;
  to.has_remainders = pending.has_remainders == 1;
}

LINATTN_DEVICE bool wants_decay_grads(const Problem& problem) {
  return problem.grad.log_decay || problem.state_space;
}

// Sums the warps' GateShares. The results are sums over the slabs too, and only the last slab has a
// share of du . r.
template <class V>
LINATTN_DEVICE void store_gate_grads(const Problem& problem, int index, int slab, bool is_last) {
  auto& memory = GradientMemory<V>::get();
  const HeadGates& gates = memory.gates(index);
  const GateShares& shares = memory.shares;
  const int first_row = 2 * reread::lane();

  float decay_grads[2] = {};
  if (wants_decay_grads(problem)) {
    const auto total = [](auto share) { return (share(0) + share(1)) + (share(2) + share(3)); };
    float reads[2];
    float late_writes[2];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int row = first_row + n;
      reads[n] = total([&](int quarter) { return shares.reads[quarter][row]; }) -
                 (shares.writes[0][row] + shares.writes[1][row]);
      late_writes[n] = total([&](int quarter) { return shares.late_writes[quarter][row]; });
    }
    const float across =
        ptx::exp2(gates.high[kSpan - 1] + gates.low[kSpan - 1]) * total([&](int quarter) {
          return shares.states[quarter] + shares.states[kQuarters + quarter];
        });
    const float both = across + LaneSums::of(reads[0] + reads[1]).after + reads[1] +
                       LaneSums::of(late_writes[0] + late_writes[1]).before;
    const auto has_grad = [&](int n) {
      return (gates.decay_has_grad[n] >> first_row / 2 & 1) != 0;
    };
    decay_grads[0] = has_grad(0) ? both + reads[0] : 0;
    decay_grads[1] = has_grad(1) ? both + late_writes[0] : 0;
  }

  const Span& span = memory.span;
  const auto add_to = [&](const Rows& rows, bool starts, auto grad) {
    if (!rows) return;
    std::byte* first =
        own_row(rows, span.batch, memory.first_head + index, span.tokens.begin + first_row);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      auto* to = reinterpret_cast<float*>(first + n * rows.row_stride);
      if (first_row + n < span.tokens.size()) *to = starts ? grad(n) : *to + grad(n);
    }
  };
  const auto beta_grad = [&](int n) { return is_last ? shares.betas[first_row + n] : 0; };
  add_to(problem.grad.log_decay, slab == 0, [&](int n) { return decay_grads[n]; });
  if constexpr (V::kErases) {
    add_to(DeltaRule::beta_grads(problem), true, beta_grad);
  } else {
    add_to(problem.grad.state_space.rate, slab == 0,
           [&](int n) { return decay_grads[n] * gates.betas[first_row + n]; });
    add_to(problem.grad.state_space.dt, slab == 0, [&](int n) {
      return gates.slopes[first_row + n] * (beta_grad(n) + decay_grads[n] * gates.rate);
    });
  }
}

}  // namespace linattn::cuda::attention::gated::raw
