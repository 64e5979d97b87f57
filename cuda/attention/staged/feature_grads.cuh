// The gradients of a chunk's queries, keys and decays, for one warp's 16 channels.
#pragma once

#include "cuda/attention/staged/channel_decay.cuh"
#include "cuda/attention/staged/gate_grads.cuh"

namespace linattn::cuda::attention::staged {

// What the features' gradients take from the states, summed over the tiles of values.
template <class V>
struct StateReads {
  typename V::Tiles queries = {};  // d(out) S^T
  typename V::Tiles readers = {};  // du S^T
  typename V::Tiles writers = {};  // r dS^T, or V dS^T
  Floats products = {};            // dS S^T, for its diagonal

  // z's values are 1, and their upstream gradient is the bias.
  LINATTN_DEVICE void start_with_z(const float* z_channels, const float* z_grad_channels) {
    const ColumnValues z = load_channels(z_channels);
    const ColumnValues z_grad = load_channels(z_grad_channels);
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      queries[i] = times(z, RowValues::load(GradientMemory<V>::get().scalars.bias + i * kTile));
      writers[i] = times(z_grad);
    }
    products = times(z, z_grad);
  }

  // A piece's S and dS, for this warp's channels.
  struct States {
    Split<V::kStateTerms> state, grad;
  };

  LINATTN_DEVICE States add(const typename GradientMemory<V>::Piece& piece) {
    const auto& [states, grads] = piece.states.tiles;
    const auto state = states[warp()].load_transposed(Side::kRight);
    const auto grad = grads[warp()].load_transposed(Side::kRight);
    add_product(products, grad, state);
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      add_product(queries[i], piece.values.given[0][i].load_transposed(Side::kLeft), state);
      add_product(writers[i], piece.values.writes[0][i].load_transposed(Side::kLeft), grad);
      if constexpr (V::kErases)
        add_product(readers[i], piece.values.writes[1][i].load_transposed(Side::kLeft), state);
    }
    return {state, grad};
  }

  // The piece with the second terms of `first`.
  LINATTN_DEVICE void add_remainders(const typename GradientMemory<V>::Piece& piece,
                                     const States& first) {
    const States second = add(piece);
    add_product(products, first.grad, second.state);
    add_product(products, second.grad, first.state);
  }
};

template <class V>
class FeatureGrads {
  using Tiles = typename V::Tiles;
  using Memory = GradientMemory<V>;

 public:
  // `decay` gives the decay per channel since_start(tile, x) and until_end(tile, x).
  template <class SinceStart, class UntilEnd>
  LINATTN_DEVICE void add_states(const StateReads<V>& reads, SinceStart since_start,
                                 UntilEnd until_end) {
    const auto& scalars = Memory::get().scalars;
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      const auto of = [&](const float* all) { return RowValues::load(all + i * kTile); };
      const Floats query = since_start(
          i, times(reads.queries[i], times(of(scalars.query_reads), of(scalars.weight))));
      const Floats writer =
          until_end(i, times(reads.writers[i], times(of(scalars.key_writes), of(scalars.betas))));
      gates.add(kEarlierGates, i, queries[i], query);
      gates.add(kLaterGates, i, keys[i], writer);
      query_grads[i] = plus(query_grads[i], query);
      key_grads[i] = plus(key_grads[i], writer);
      if constexpr (V::kErases) {
        const Floats reader = since_start(
            i, times(reads.readers[i], negated(times(of(scalars.key_reads), of(scalars.betas)))));
        gates.add(kEarlierGates, i, keys[i], reader);
        key_grads[i] = plus(key_grads[i], reader);
      }
    }
  }

  template <class PairLevel>
  LINATTN_DEVICE void add_level(const PairLevel& level) {
    const auto& pair_grads = Memory::get().pair_grads;
    Split<V::kInputTerms> query_operands[V::kTiles];
    Split<V::kKeyTerms> key_operands[V::kTiles];
    Split<V::kInputTerms> query_columns[V::kTiles] = {};
    Split<V::kKeyTerms> key_columns[V::kTiles] = {};
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      if (!level.reads(i) && !level.writes(i)) continue;
      query_operands[i] = Split<V::kInputTerms>::from(level.decayed(i, queries[i]));
      key_operands[i] = Split<V::kKeyTerms>::from(level.decayed(i, keys[i]));
      if (level.reads(i)) query_columns[i] = transposed(query_operands[i]);
      if (level.writes(i) || V::kErases) key_columns[i] = transposed(key_operands[i]);
    }
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      Floats query = {};
      Floats reader = {};
      Floats writer = {};
#pragma unroll
      for (int j = 0; j < V::kTiles; ++j) {
        const auto reads = [&](int n) {
          return level.own_pairs(pair_grads[n][pair_index(i, j)].load(Side::kLeft));
        };
        const auto writes = [&](int n) {
          return level.own_pairs(pair_grads[n][pair_index(j, i)].load_transposed(Side::kLeft));
        };
        if (level.has(i, j)) add_product(query, reads(0), key_columns[j]);
        if (level.has(j, i)) add_product(writer, writes(0), query_columns[j]);
        if constexpr (V::kErases) {
          if (level.has(i, j)) add_product(reader, reads(1), key_columns[j]);
          if (level.has(j, i)) add_product(writer, writes(1), key_columns[j]);
        }
      }
      if (level.reads(i)) {
        gates.add(kEarlierGates, i, value_of(query_operands[i]), query);
        query_grads[i] = plus(query_grads[i], level.decayed(i, query));
      }
      const bool key_reads = V::kErases && level.reads(i);
      if (!key_reads && !level.writes(i)) continue;
      gates.add(kEarlierGates, i, value_of(key_operands[i]),
                key_reads ? minus(reader, writer) : negated(writer));
      key_grads[i] =
          plus(key_grads[i], level.decayed(i, key_reads ? plus(reader, writer) : writer));
    }
  }

  // A token's pair with itself does not decay, so the gates' gradients leave it out.
  LINATTN_DEVICE void add_own_pairs() {
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      const auto grads = RowValues::load(Memory::get().undecayed_grads[0] + i * kTile);
      query_grads[i] = plus(query_grads[i], times(keys[i], grads));
      key_grads[i] = plus(key_grads[i], times(queries[i], grads));
    }
  }

  Tiles queries;
  Tiles keys;
  Tiles query_grads = {};
  Tiles key_grads = {};
  std::conditional_t<V::kPerChannel, ChannelGateGrads<V>, TokenGateGrads<V>> gates;
};

}  // namespace linattn::cuda::attention::staged
