// A warp's tiles of dP and dA, and the terms that their pairs of tokens give to dg.
//
// Those terms come from Q K^T and K K^T rather than from dq and dk, so they do not depend on how dP
// and dA are rounded. That also lets the additive rule sum dP over all heads before it is applied.
// The delta rule lacks the registers for that, and starts afresh with each head.
#pragma once

#include "cuda/attention/gated/raw/gradients/feed.cuh"
#include "cuda/attention/gated/raw/gradients/gate_terms.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class PairGrads {
 public:
  // Clears the sums for one of the warp's tiles, and finds its dot products if they are wanted.
  LINATTN_DEVICE void start(const WarpPart<V>& part, int a, bool with_dots) {
#pragma unroll
    for (int n = 0; n < V::kTriangles; ++n) grads_[n][a] = dots_[n][a] = {};
    if (!with_dots || !part.has_pairs(a)) return;
    auto& features = GradientMemory<V>::get().features;
#pragma unroll
    for (int c = 0; c < V::kSlabTiles; ++c) {
      const auto writers = features[1].tile(part.quarter, c, Side::kRight);
#pragma unroll
      for (int n = 0; n < V::kTriangles; ++n)
        add_product(dots_[n][a], features[n].tile(part.token_tile(a), c, Side::kLeft), writers);
    }
    // A token's pair with itself does not decay, and would drown the others in dg.
    if (V::kErases) dots_[0][a] = lower(part, dots_[0][a], a, 0);
  }

  // Adds one head's d(out) r^T and du r^T, times their gates.
  LINATTN_DEVICE void add(const WarpPart<V>& part, int a, const PairTiles<V>& products,
                          const HeadGates& gates, const GradientWork& work, GateTerms& terms) {
    const RowGates<V> rows(gates, work.scale, part.token_tile(a));
    const Floats weights = rows.weigh_writers(gates, part.quarter);
    if constexpr (V::kErases) {
      grads_[0][a] = lower(part, times(products[0][a], rows.query, weights), a, 1);
      grads_[1][a] = lower(part, times(products[1][a], rows.key, weights), a, 0);
      const Floats pairs = plus(times(grads_[0][a], dots_[0][a]), times(grads_[1][a], dots_[1][a]));
      terms.reads[a].add_shares(pairs);
      terms.writes.add_shares(pairs);
    } else {
      const Floats scores = times(products[0][a], rows.query);
      Floats earlier = times(scores, weights);
      if (part.token_tile(a) == part.quarter)
        earlier = add_own_pairs(part, a, scores, earlier, gates, work);
      const ColumnValues betas = ColumnValues::load(gates.betas + part.quarter * kTile);
      grads_[0][a] = plus(grads_[0][a], times(earlier, betas));
      const Floats pairs = times(earlier, dots_[0][a]);
      terms.reads[a].add_shares(times(pairs, betas));
      terms.writes.add_shares(pairs);
    }
  }

  // Under nearly parallel keys dP K is a small difference, so it too needs the remainders.
  LINATTN_DEVICE void store(const WarpPart<V>& part, int a, bool with_remainders,
                            Piece<V>& to) const {
    const int index = pair_index(part.token_tile(a), part.quarter);
#pragma unroll
    for (int n = 0; n < V::kTriangles; ++n) to.triangles[0][n][index].store(grads_[n][a]);
    if constexpr (V::kRemainders) {
      if (!with_remainders) return;
#pragma unroll
      for (int n = 0; n < V::kTriangles; ++n)
        to.triangles[1][n][index].store(Split<1>{{Split<2>::from(grads_[n][a]).terms[1]}});
    }
  }

 private:
  // For a tile on the diagonal: adds each token's own pairs to dP, and publishes their terms.
  // Returns the part of `decayed` in which a token reads an earlier one.
  LINATTN_DEVICE Floats add_own_pairs(const WarpPart<V>& part, int a, const Floats& scores,
                                      const Floats& decayed, const HeadGates& gates,
                                      const GradientWork& work) {
    auto& memory = GradientMemory<V>::get();
    const int first = part.quarter * kTile;
    const auto is_own = [&](int e) { return is_own_pair(work.problem, row_of(e), column_of(e)); };
    const ColumnValues norms = ColumnValues::load(memory.factors[1] + first);
    const ColumnValues weights = ColumnValues::load(gates.own + first);
    const Floats own = times(scores, norms);
    grads_[0][a] =
        plus(grads_[0][a], Floats::of([&](int e) { return is_own(e) ? own[e] * weights[e] : 0; }));
    if (work.gate_grads[1]) {
      ColumnValues terms = {};
      terms.add_shares(Floats::of([&](int e) { return is_own(e) ? own[e] * dots_[0][a][e] : 0; }));
      publish_columns(terms, memory.shares.betas + first);
    }
    return Floats::of(
        [&](int e) { return column_of(e) < row_of(e) && !is_own(e) ? decayed[e] : 0; });
  }

  // Zeros where the writer is `gap` or more tokens after the reader. `gap` is 0 or 1.
  LINATTN_DEVICE static Floats lower(const WarpPart<V>& part, const Floats& pairs, int a, int gap) {
    const bool is_whole = part.token_tile(a) != part.quarter;
    return Floats::of([&](int e) {
      const bool is_below = e / 2 == 1 || (e / 2 != 2 && column_of(e % 2) < row_of(0) + gap);
      return is_whole || is_below ? pairs[e] : 0;
    });
  }

  PairTiles<V> dots_ = {};   // Q K^T and K K^T, over the slab
  PairTiles<V> grads_ = {};  // dP and dA
};

}  // namespace linattn::cuda::attention::gated::raw
