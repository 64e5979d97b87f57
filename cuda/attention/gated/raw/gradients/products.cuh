// A warp's part of one head's sums over the value channels.
#pragma once

#include "cuda/attention/gated/raw/gradients/memory.cuh"

namespace linattn::cuda::attention::gated::raw {

// The tiles of the triangles that a warp has: [triangle][its tile of readers].
template <class V>
using PairTiles = Floats[V::kTriangles][2];

template <class V>
struct ValueProducts {
  const WarpPart<V> part;
  typename V::Tiles queries = {};  // d(out) S^T
  typename V::Tiles readers = {};  // du S^T
  typename V::Tiles writers = {};  // r dS^T
  PairTiles<V> pairs = {};         // d(out) r^T and du r^T
  Floats states = {};              // its trace is <S, dS>, over one of the quarter's channel tiles

  LINATTN_DEVICE void add(const Piece<V>& piece) {
#pragma unroll
    for (int v = 0; v < kPieceTiles; ++v) add(piece.streams.rows, piece.streams.states, v);
  }

 private:
  LINATTN_DEVICE void add(const PieceRows* rows,
                          const StoredTile<1> (*stored)[kPieceTiles][V::kSlabTiles], int v) {
    const auto load = [&](int which, Split<1>(&to)[V::kOwnTiles]) {
#pragma unroll
      for (int c = 0; c < V::kOwnTiles; ++c)
        to[c] = stored[which][v][part.channel_tile(c)].load_transposed(Side::kRight);
    };
    const auto multiply = [&](typename V::Tiles& sums, int a, Stream stream,
                              const Split<1>(&state)[V::kOwnTiles]) {
      const Split<1> tile = rows[stream].tile(part.token_tile(a), v, Side::kLeft);
#pragma unroll
      for (int c = 0; c < V::kOwnTiles; ++c) add_product(sums[a][c], tile, state[c]);
      return tile;
    };

    Split<1> state[V::kOwnTiles];
    load(0, state);
    const Split<1> written = rows[kResiduals].tile(part.quarter, v, Side::kRight);
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      add_product(pairs[0][a], multiply(queries, a, kOutGrads, state), written);
      if constexpr (V::kErases)
        add_product(pairs[1][a], multiply(readers, a, kWriteGrads, state), written);
    }

    Split<1> state_grad[V::kOwnTiles];
    load(1, state_grad);
    const auto own = [&](const Split<1>(&tiles)[V::kOwnTiles]) {
      return part.half == 0 ? Split<1>{tiles[0]} : Split<1>{tiles[V::kOwnTiles - 1]};
    };
    add_product(states, own(state_grad), own(state));
#pragma unroll
    for (int a = 0; a < 2; ++a) multiply(writers, a, kResiduals, state_grad);
  }
};

}  // namespace linattn::cuda::attention::gated::raw
