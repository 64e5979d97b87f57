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
// on is the same number in both reads and writes, but for float32's rounding.
//
// The additive rule sums its writes and late writes without their beta. Together with the terms of
// the token's own pairs they are then beta's gradient, and those terms alone an own weight's. With
// the token's reads they are q . dq, which gives a divisor's.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::raw {

// Starts to copy the SavedTokens of one of the block's heads. Absent tokens become zeros.
template <class V>
LINATTN_DEVICE void fetch_gates(const GradientWork& work, const Span& span, int head) {
  const int first_row = 2 * reread::lane();
  const auto* from = own_row<SavedToken>(work.tokens, span.batch, head, span.tokens.begin);
#pragma unroll
  for (int row = first_row; row < first_row + 2; ++row) {
    ptx::copy_async(&GradientMemory<V>::get().saved_tokens[row], from + row,
                    row < span.tokens.size());
  }
  ptx::commit_copies();
}

// The head's entry of Saved::has_remainders.
template <class V>
LINATTN_DEVICE std::uint8_t load_remainder_flag(const GradientWork& work, const Span& span,
                                                int head) {
  if (!V::kRemainders) return 0;
  return *own_row<std::uint8_t>(work.has_remainders, span.batch, head, span.slot(kSpan));
}

// The factors of q's and k's rows, from the first head's SavedTokens, which must have arrived.
template <class V>
LINATTN_DEVICE void publish_factors(const Problem& problem) {
  auto& memory = GradientMemory<V>::get();
  const int first_row = 2 * reread::lane();
  const SavedToken tokens[2] = {memory.saved_tokens[first_row], memory.saved_tokens[first_row + 1]};
  const Presence presences[2] = {memory.presences[first_row], memory.presences[first_row + 1]};
  bool is_any_void = false;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const bool is_present = n < 2 ? presences[n % 2].reads : presences[n % 2].writes;
    const float factor = !is_present ? 0 : problem.state_space ? 1 : tokens[n % 2].factors[n / 2];
    memory.factors[n / 2][first_row + n % 2] = factor;
    is_any_void |= factor == 0;
  }
  is_any_void = __any_sync(~0U, is_any_void) != 0;
  if (first_row == 0) memory.has_void_rows = is_any_void;
}

// Fills the HeadGates of the block's head with this index, whose SavedTokens must have arrived.
template <class V>
LINATTN_DEVICE void publish_gates(const Problem& problem, int index, std::uint8_t remainder_flag) {
  constexpr float kRounder = 0x1.8p15F;  // adding it rounds to a multiple of 2^-8
  auto& memory = GradientMemory<V>::get();
  const int first_row = 2 * reread::lane();
  SavedToken tokens[2];
  std::uint32_t have_grads[2];
  float high[2];
  float low[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    tokens[n] = memory.saved_tokens[first_row + n];
    const bool underflows = tokens[n].log_decay < kLowestLog<float>;
    have_grads[n] = __ballot_sync(~0U, memory.presences[first_row + n].writes && !underflows);
    const float log2 = TokenGates{tokens[n].log_decay}.log2_decay();
    high[n] = (log2 + kRounder) - kRounder;
    low[n] = log2 - high[n];
  }
  float high_sum = LaneSums::of(high[0] + high[1]).before;
  float low_sum = LaneSums::of(low[0] + low[1]).before;

  HeadGates& to = memory.gates(index);
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    to.high[first_row + n] = high_sum += high[n];
    to.low[first_row + n] = low_sum += low[n];
    to.betas[first_row + n] = tokens[n].weight;
    if (V::kErases) continue;
    to.own[first_row + n] = problem.state_space.own ? tokens[n].factors[0] : tokens[n].weight;
    to.reads[first_row + n] = problem.state_space.divisor ? tokens[n].factors[1] : 1;
    to.slopes[first_row + n] = tokens[n].factors[0];
  }
  if (first_row != 0) return;
  to.decay_has_grad[0] = have_grads[0];
  to.decay_has_grad[1] = have_grads[1];
  to.rate = tokens[0].factors[1];
  to.has_remainders = remainder_flag == 1;
}

// Sums the warps' GateShares. The results are sums over the slabs too, and only the last slab has a
// share of du . r.
template <class V>
LINATTN_DEVICE void store_gate_grads(const GradientWork& work, int index, int slab, bool is_last) {
  auto& memory = GradientMemory<V>::get();
  const HeadGates& gates = memory.gates(index);
  const GateShares& shares = memory.shares;
  const int first_row = 2 * reread::lane();

  // The shares of a gradient that is not wanted hold anything, and nothing below stores it.
  const auto total = [](auto share) { return (share(0) + share(1)) + (share(2) + share(3)); };
  float reads[2];
  float late_writes[2];
  float beta_grads[2];
  float third_grads[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int row = first_row + n;
    const float writes = shares.writes[0][row] + shares.writes[1][row];
    const float late = total([&](int quarter) { return shares.late_writes[quarter][row]; });
    const float beta = V::kErases ? 1 : gates.betas[row];
    const float read = total([&](int quarter) { return shares.reads[quarter][row]; });
    reads[n] = read - beta * writes;
    late_writes[n] = beta * late;
    const float own =
        (V::kErases ? is_last : !work.problem.state_space.own) ? shares.betas[row] : 0;
    beta_grads[n] = V::kErases ? own : writes + late + own;
    third_grads[n] =
        work.problem.state_space.own ? shares.betas[row] : -(read + beta * own) * gates.reads[row];
  }
  const float states = total(
      [&](int quarter) { return shares.states[quarter] + shares.states[kQuarters + quarter]; });
  const float both = ptx::exp2(gates.high[kSpan - 1] + gates.low[kSpan - 1]) * states +
                     LaneSums::of(reads[0] + reads[1]).after + reads[1] +
                     LaneSums::of(late_writes[0] + late_writes[1]).before;

  // In the order of GradientWork::gate_grads.
  const bool has_rate = !V::kErases && work.problem.state_space.has_rate();
  float grads[3][2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int row = first_row + n;
    const bool has_grad = (gates.decay_has_grad[n] >> first_row / 2 & 1) != 0;
    const float decay = has_grad ? both + (n == 0 ? reads[0] : late_writes[0]) : 0;
    const bool writes = V::kErases || memory.presences[row].writes;
    const float beta = writes ? beta_grads[n] : 0;
    grads[0][n] = has_rate ? decay * gates.betas[row] : decay;
    grads[1][n] = has_rate ? gates.slopes[row] * (beta + decay * gates.rate) : beta;
    grads[2][n] = writes ? third_grads[n] : 0;
  }

  const Span span = memory.span;
  const int head = memory.first_head + index;
#pragma unroll
  for (int n = 0; n < (V::kErases ? 4 : 6); ++n) {
    const Rows& rows = work.gate_grads[n / 2];
    const std::int64_t token = span.tokens.begin + first_row + n % 2;
    float* to = own_row<float>(rows, span.batch, head, token);
    const bool exists = rows && token < span.tokens.end;
    const float earlier = exists && slab != 0 ? *to : 0;
    if (exists) *to = earlier + grads[n / 2][n % 2];
  }
}

}  // namespace linattn::cuda::attention::gated::raw
