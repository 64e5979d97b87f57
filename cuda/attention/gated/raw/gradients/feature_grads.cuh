// A warp's part of dq and dk, summed over the block's heads.
#pragma once

#include "cuda/attention/gated/raw/gradients/gate_terms.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class FeatureGrads {
  using Part = WarpPart<V>;
  using Operands = Split<V::kInputTerms>[V::kOwnTiles];

 public:
  typename V::Tiles grads[2] = {};  // of q and of k

  // Adds what a head's S and dS give to one of the warp's tiles of tokens.
  LINATTN_DEVICE void add_states(const Part& part, int a, const ValueProducts<V>& products,
                                 const HeadGates& gates, float scale, GateTerms& terms) {
    __syncwarp();  // or the compiler would load for both tiles at once, and run out of registers
    const RowGates<V> rows(gates, scale, part.token_tile(a));
    typename V::Half features[2][V::kOwnTiles];
#pragma unroll
    for (int n = 0; n < 2 * V::kOwnTiles; ++n) {
      features[n % 2][n / 2] = GradientMemory<V>::get().features[n % 2].tile(
          part.token_tile(a), part.channel_tile(n / 2), Side::kLeft);
    }
    const auto add = [&](int which, const RowValues& factors, const typename V::Tiles& tiles,
                         const RowValues& term_factors, RowValues& term) {
      RowValues dots = {};
#pragma unroll
      for (int c = 0; c < V::kOwnTiles; ++c) {
        grads[which][a][c] = plus(grads[which][a][c], times(factors, tiles[a][c]));
        dots.add_shares(times(features[which][c], tiles[a][c]));
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) term.x[n] += term_factors.x[n] * dots.x[n];
    };
    const RowValues since_start = rows.since_start();
    const RowValues query = rows.query * since_start;
    add(0, query, products.queries, query, terms.reads[a]);
    const RowValues key = rows.key * since_start;
    if constexpr (V::kErases) add(1, key, products.readers, key, terms.reads[a]);
    const RowValues until_end = rows.until_end(gates);
    add(1, rows.write * until_end, products.writers, rows.late * until_end, terms.late_writes[a]);
  }

  // dq += dP K, and dk += dP^T Q + dA K + dA^T K
  LINATTN_DEVICE void add_pairs(const Triangles<V>& triangles) {
    const Part part;
    part.half == 0 ? add_pairs<0>(part, triangles) : add_pairs<1>(part, triangles);
  }

 private:
  template <int kHalf>
  LINATTN_DEVICE void add_pairs(Part part, const Triangles<V>& triangles) {
    part.half = kHalf;  // which decides all branches below
#pragma unroll
    for (int j = 0; j < kSpanTiles; ++j) {
      Operands queries;
      Operands keys;
      if (j >= part.token_tile(0)) load_operands(part, 0, j, queries);
      if (V::kErases || j <= part.token_tile(1)) load_operands(part, 1, j, keys);
#pragma unroll
      for (int a = 0; a < 2; ++a) {
        const int i = part.token_tile(a);
        if (j <= i) {
          const int index = pair_index(i, j);
          multiply(grads[0][a], triangles[0][index].load(Side::kLeft), keys);
          if constexpr (V::kErases)
            multiply(grads[1][a], triangles[1][index].load(Side::kLeft), keys);
        }
        if (j >= i) {
          const int index = pair_index(j, i);
          multiply(grads[1][a], triangles[0][index].load_transposed(Side::kLeft), queries);
          if constexpr (V::kErases)
            multiply(grads[1][a], triangles[1][index].load_transposed(Side::kLeft), keys);
        }
      }
    }
  }

  // The warp's channels of q or k, for one tile of tokens.
  LINATTN_DEVICE static void load_operands(const Part& part, int which, int tokens, Operands& to) {
    auto& features = GradientMemory<V>::get().features[which];
#pragma unroll
    for (int c = 0; c < V::kOwnTiles; ++c) {
      const auto tile = features.transposed_tile(tokens, part.channel_tile(c), Side::kRight);
      if constexpr (V::kInputTerms == 1) {
        to[c] = {{tile}};
      } else {
        to[c] = Split<2>::from(times(tile));
      }
    }
  }

  LINATTN_DEVICE static void multiply(Floats (&sums)[V::kOwnTiles],
                                      const Split<V::kInputTerms>& pairs, const Operands& right) {
#pragma unroll
    for (int c = 0; c < V::kOwnTiles; ++c) add_product(sums[c], pairs, right[c]);
  }
};

}  // namespace linattn::cuda::attention::gated::raw
