// A warp's part of dq and dk, summed over the block's heads, and its shares of each head's dg.
#pragma once

#include "cuda/attention/gated/raw/gradients/products.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class FeatureGrads {
  using Memory = GradientMemory<V>;
  using Part = WarpPart<V>;

 public:
  typename V::Tiles grads[2] = {};  // of q and of k

  // Adds what a head's states give, finds its dP and dA, and publishes its GateShares.
  LINATTN_DEVICE void add_head(const ValueProducts<V>& products, const HeadGates& gates,
                               float scale, bool has_decay_grads, bool is_first) {
    const Part part;
    Terms terms;
#pragma unroll
    for (int a = 0; a < 2; ++a)
      add_states(part, products, a, Readers(part, gates, scale, a), gates, terms);
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      if (V::kErases || is_first) start_pairs(part, a, has_decay_grads);
      if (part.has_pairs(a))
        add_pairs(part, products, a, Readers(part, gates, scale, a), gates, terms);
    }
    if (has_decay_grads) publish(part, terms, products.states);
  }

  // The additive rule has the registers to sum dP over the heads first. The delta rule must call
  // these two for each head, with a barrier between them.
  LINATTN_DEVICE void store_pairs(Piece<V>& to) const {
    const Part part;
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      if (!part.has_pairs(a)) continue;
#pragma unroll
      for (int n = 0; n < V::kTriangles; ++n)
        to.triangles[n][pair_index(part.token_tile(a), part.quarter)].store(pair_grads_[n][a]);
    }
  }

  // dq += dP K, and dk += dP^T Q + dA K + dA^T K
  LINATTN_DEVICE void apply_pairs(const Piece<V>& from) {
    const Part part;
    part.half == 0 ? apply_pairs<0>(part, from) : apply_pairs<1>(part, from);
  }

 private:
  using Operands = Split<V::kInputTerms>[V::kOwnTiles];

  // This lane's shares of the sums in gates.cuh.
  struct Terms {
    RowValues reads[2] = {};
    RowValues late_writes[2] = {};
    ColumnValues writes = {};
  };

  // The numbers of one of the warp's tiles of tokens.
  struct Readers {
    RowValues high, low;
    RowValues query;  // w
    RowValues key;    // -beta n^2
    RowValues write;  // beta, or beta n where r lacks the n

    LINATTN_DEVICE Readers(const Part& part, const HeadGates& gates, float scale, int a) {
      const auto of = [&](const float* all) {
        return RowValues::load(all + part.token_tile(a) * kTile);
      };
      const RowValues betas = of(gates.betas);
      const RowValues query_norms = of(Memory::get().factors[0]);
      const RowValues key_norms = of(Memory::get().factors[1]);
      high = of(gates.high);
      low = of(gates.low);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        query.x[n] = scale * query_norms.x[n];
        key.x[n] = -betas.x[n] * key_norms.x[n] * key_norms.x[n];
        write.x[n] = V::kErases ? betas.x[n] : betas.x[n] * key_norms.x[n];
      }
    }
  };

  template <int kHalf>
  LINATTN_DEVICE void apply_pairs(const Part& part, const Piece<V>& from) {
    const auto& triangles = from.triangles;
#pragma unroll
    for (int j = 0; j < kSpanTiles; ++j) {
      Operands queries;
      Operands keys;
      if (j >= kHalf) load_operands(part, 0, j, queries);
      if (V::kErases || j <= kHalf + 2) load_operands(part, 1, j, keys);
#pragma unroll
      for (int a = 0; a < 2; ++a) {
        const int i = kHalf + 2 * a;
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

  LINATTN_DEVICE void add_states(const Part& part, const ValueProducts<V>& products, int a,
                                 const Readers& rows, const HeadGates& gates, Terms& terms) {
    RowValues query_reads;
    RowValues key_reads;
    RowValues key_writes;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float since_start = ptx::exp2(rows.high.x[n] + rows.low.x[n]);
      query_reads.x[n] = rows.query.x[n] * since_start;
      key_reads.x[n] = rows.key.x[n] * since_start;
      key_writes.x[n] = rows.write.x[n] * ptx::exp2((gates.high[kSpan - 1] - rows.high.x[n]) +
                                                    (gates.low[kSpan - 1] - rows.low.x[n]));
    }
    typename V::Half features[2][V::kOwnTiles];
#pragma unroll
    for (int n = 0; n < 2 * V::kOwnTiles; ++n) {
      features[n % 2][n / 2] = Memory::get().features[n % 2].tile(
          part.token_tile(a), part.channel_tile(n / 2), Side::kLeft);
    }
    const auto add = [&](int which, const RowValues& factors, const typename V::Tiles& tiles,
                         RowValues& term) {
      RowValues dots = {};
#pragma unroll
      for (int c = 0; c < V::kOwnTiles; ++c) {
        grads[which][a][c] = plus(grads[which][a][c], times(factors, tiles[a][c]));
        dots.add_shares(times(features[which][c], tiles[a][c]));
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) term.x[n] += factors.x[n] * dots.x[n];
    };
    add(0, query_reads, products.queries, terms.reads[a]);
    if constexpr (V::kErases) add(1, key_reads, products.readers, terms.reads[a]);
    add(1, key_writes, products.writers, terms.late_writes[a]);
  }

  // Clears a tile of dP and dA, and finds that of Q K^T and K K^T.
  LINATTN_DEVICE void start_pairs(const Part& part, int a, bool has_decay_grads) {
#pragma unroll
    for (int n = 0; n < V::kTriangles; ++n) pair_grads_[n][a] = dots_[n][a] = {};
    if (!has_decay_grads || !part.has_pairs(a)) return;
    auto& features = Memory::get().features;
#pragma unroll
    for (int c = 0; c < V::kSlabTiles; ++c) {
      const auto writers = features[1].tile(part.quarter, c, Side::kRight);
#pragma unroll
      for (int n = 0; n < V::kTriangles; ++n)
        add_product(dots_[n][a], features[n].tile(part.token_tile(a), c, Side::kLeft), writers);
    }
    // A token's pair with itself does not decay, and would drown the others in dg.
    dots_[0][a] = lower(part, dots_[0][a], a, 0);
  }

  // Zeros where the writer is `gap` or more tokens after the reader. `gap` is 0 or 1.
  LINATTN_DEVICE static Floats lower(const Part& part, const Floats& pairs, int a, int gap) {
    const bool is_whole = part.token_tile(a) != part.quarter;
    return Floats::of([&](int e) {
      const bool is_below = e / 2 == 1 || (e / 2 != 2 && column_of(e % 2) < row_of(0) + gap);
      return is_whole || is_below ? pairs[e] : 0;
    });
  }

  LINATTN_DEVICE void add_pairs(const Part& part, const ValueProducts<V>& products, int a,
                                const Readers& rows, const HeadGates& gates, Terms& terms) {
    const auto of = [&](const float* all) {
      return ColumnValues::load(all + part.quarter * kTile);
    };
    const ColumnValues high = of(gates.high);
    const ColumnValues low = of(gates.low);
    Floats weights = Floats::of(
        [&](int e) { return ptx::exp2((rows.high[e] - high[e]) + (rows.low[e] - low[e])); });
    weights = V::kErases ? times(of(gates.betas), weights)
                         : times(of(gates.betas), of(Memory::get().factors[1]), weights);
    const Floats scores = lower(part, times(products.pairs[0][a], rows.query, weights), a, 1);
    pair_grads_[0][a] = V::kErases ? scores : plus(pair_grads_[0][a], scores);
    Floats pairs = times(scores, dots_[0][a]);
    if constexpr (V::kErases) {
      pair_grads_[1][a] = lower(part, times(products.pairs[1][a], rows.key, weights), a, 0);
      pairs = plus(pairs, times(pair_grads_[1][a], dots_[1][a]));
    }
    terms.reads[a].add_shares(pairs);
    terms.writes.add_shares(pairs);
  }

  LINATTN_DEVICE static void publish(const Part& part, const Terms& terms, const Floats& states) {
    const float reads = part.sum_rows(terms.reads);
    const float late_writes = part.sum_rows(terms.late_writes);
    float writes = scatter_sums<4>(terms.writes.x);
    writes += __shfl_xor_sync(~0U, writes, 16);
    const float state = trace(states);

    GateShares& to = Memory::get().shares;
    to.reads[part.quarter][part.summed_row()] = reads;
    to.late_writes[part.quarter][part.summed_row()] = late_writes;
    const int element = lane() / 4 % 2 + lane() / 8 * 4;
    if (lane() < 16) to.writes[part.half][part.quarter * kTile + column_of(element)] = writes;
    if (lane() == 0) to.states[part.index] = part.half < V::kOwnTiles ? state : 0;
  }

  // In lane 0. Rows n and n + 8 have their diagonal elements in lane 4 n + n / 2.
  LINATTN_DEVICE static float trace(const Floats& tile) {
    float sum = lane() / 4 % 2 == 0 ? tile[0] + tile[6] : tile[1] + tile[7];
    sum += __shfl_xor_sync(~0U, sum, 4);
    sum += __shfl_xor_sync(~0U, sum, 9);
    return sum + __shfl_xor_sync(~0U, sum, 18);
  }

  // The warp's channels of q or k, for one tile of tokens.
  LINATTN_DEVICE static void load_operands(const Part& part, int which, int tokens, Operands& to) {
#pragma unroll
    for (int c = 0; c < V::kOwnTiles; ++c) {
      const auto tile =
          Memory::get().features[which].transposed_tile(tokens, part.channel_tile(c), Side::kRight);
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

  PairTiles<V> dots_ = {};        // Q K^T and K K^T below the diagonal, over the slab
  PairTiles<V> pair_grads_ = {};  // dP and dA
};

}  // namespace linattn::cuda::attention::gated::raw
