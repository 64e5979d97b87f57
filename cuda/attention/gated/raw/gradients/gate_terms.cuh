// What a warp needs of one head's gates, and what it gives back for their gradients.
#pragma once

#include "cuda/attention/gated/raw/gradients/products.cuh"

namespace linattn::cuda::attention::gated::raw {

// The numbers of one of a warp's tiles of tokens.
template <class V>
struct RowGates {
  RowValues high, low;
  RowValues query;  // w
  RowValues key;    // -beta n^2
  RowValues write;  // beta, or beta n where r lacks the n
  RowValues late;   // the factor of a late write's term: beta, or under the additive rule n

  LINATTN_DEVICE RowGates(const HeadGates& gates, float scale, int tile) {
    const auto of = [&](const float* all) { return RowValues::load(all + tile * kTile); };
    const auto& factors = GradientMemory<V>::get().factors;
    const RowValues betas = of(gates.betas);
    const RowValues key_norms = of(factors[1]);
    high = of(gates.high);
    low = of(gates.low);
    query = RowValues::all(scale) * of(factors[0]);
    if (!V::kErases) query = query * of(gates.reads);
    key = RowValues::all(-1) * betas * key_norms * key_norms;
    write = V::kErases ? betas : betas * key_norms;
    late = V::kErases ? betas : key_norms;
  }

  LINATTN_DEVICE RowValues since_start() const {
    return {{ptx::exp2(high.x[0] + low.x[0]), ptx::exp2(high.x[1] + low.x[1])}};
  }
  LINATTN_DEVICE RowValues until_end(const HeadGates& gates) const {
    const auto of = [&](int n) {
      return decay_between(gates.high[kSpan - 1], gates.low[kSpan - 1], high.x[n], low.x[n]);
    };
    return {{of(0), of(1)}};
  }

  // The decay from each token of another tile to each of this one, times the writer's `late`.
  LINATTN_DEVICE Floats weigh_writers(const HeadGates& gates, int tile) const {
    const auto of = [&](const float* all) { return ColumnValues::load(all + tile * kTile); };
    const ColumnValues highs = of(gates.high);
    const ColumnValues lows = of(gates.low);
    const Floats decays =
        Floats::of([&](int e) { return decay_between(high[e], low[e], highs[e], lows[e]); });
    return times(of(V::kErases ? gates.betas : GradientMemory<V>::get().factors[1]), decays);
  }

 private:
  LINATTN_DEVICE static float decay_between(float high, float low, float earlier_high,
                                            float earlier_low) {
    return ptx::exp2((high - earlier_high) + (low - earlier_low));
  }
};

// Sums the lanes' shares of a tile's columns, into to[0] to to[15].
LINATTN_DEVICE void publish_columns(const ColumnValues& shares, float* to) {
  float sum = scatter_sums<4>(shares.x);
  sum += __shfl_xor_sync(~0U, sum, 16);
  if (lane() < 16) to[column_of(lane() / 4 % 2 + lane() / 8 * 4)] = sum;
}

// A lane's shares of the sums in gates.cuh.
struct GateTerms {
  RowValues reads[2] = {};
  RowValues late_writes[2] = {};
  ColumnValues writes = {};

  template <class V>
  LINATTN_DEVICE void publish(const WarpPart<V>& part, const TileDot& states) const {
    const float read = part.sum_rows(reads);
    const float late_write = part.sum_rows(late_writes);
    const float state = states.total();

    GateShares& to = GradientMemory<V>::get().shares;
    to.reads[part.quarter][part.summed_row()] = read;
    to.late_writes[part.quarter][part.summed_row()] = late_write;
    publish_columns(writes, to.writes[part.half] + part.quarter * kTile);
    if (lane() == 0) to.states[part.index] = state;
  }
};

// The diagonal of du r^T is the gradient of beta.
template <class V>
LINATTN_DEVICE void publish_beta_grads(const WarpPart<V>& part, const Floats (&pairs)[2]) {
  if (part.quarter % 2 != part.half) return;
  const auto own = Floats::of([&](int e) { return part.quarter < 2 ? pairs[0][e] : pairs[1][e]; });
  RowValues::diagonal_of(own).store(GradientMemory<V>::get().shares.betas + part.quarter * kTile);
}

}  // namespace linattn::cuda::attention::gated::raw
