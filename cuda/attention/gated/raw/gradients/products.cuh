// A warp's part of one head's sums over the value channels.
#pragma once

#include "cuda/attention/gated/raw/gradients/memory.cuh"

namespace linattn::cuda::attention::gated::raw {

// The tiles of the triangles that a warp has: [triangle][its tile of readers].
template <class V>
using PairTiles = Floats[V::kTriangles][2];

// The sum of the products of two tiles' elements, as the trace of a b^T. The upper and the lower
// rows share one 8 x 8 block of that product.
class TileDot {
 public:
  LINATTN_DEVICE void add(const Split<1>& a, const Split<1>& b) {
    const std::uint32_t* left = a.terms[0].pairs;
    const std::uint32_t* right = b.terms[0].pairs;
#pragma unroll
    for (int n = 0; n < 2; ++n)
      ptx::mma_bf16(sums_, {left[n], left[n], left[n + 2], left[n + 2]}, right[n], right[n + 2]);
  }

  // In lane 0. Row n has its diagonal element in lane 4 n + n / 2.
  LINATTN_DEVICE float total() const {
    float sum = lane() / 4 % 2 == 0 ? sums_[0] : sums_[1];
    sum += __shfl_xor_sync(~0U, sum, 4);
    sum += __shfl_xor_sync(~0U, sum, 9);
    return sum + __shfl_xor_sync(~0U, sum, 18);
  }

 private:
  float sums_[4] = {};
};

template <class V>
struct ValueProducts {
  typename V::Tiles queries = {};  // d(out) S^T
  typename V::Tiles readers = {};  // du S^T
  typename V::Tiles writers = {};  // r dS^T
  PairTiles<V> pairs = {};         // d(out) r^T and du r^T
  TileDot states;                  // <S, dS>, over one of the quarter's channel tiles

  LINATTN_DEVICE void add(const WarpPart<V>& part, const Piece<V>& piece) {
    const auto add_tile = [&](int v) { add(part, piece.streams.rows, piece.streams.states, v); };
    if constexpr (V::kBlocksPerMultiprocessor == 1) {
      add_tile(0);
      add_tile(1);
    } else {  // which leaves no registers to load ahead
#pragma unroll 1
      for (int v = 0; v < kPieceTiles; ++v) add_tile(v);
    }
  }

 private:
  LINATTN_DEVICE void add(const WarpPart<V>& part, const PieceRows* rows,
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
    if (part.half < V::kOwnTiles) states.add(state_grad[part.half], state[part.half]);
#pragma unroll
    for (int a = 0; a < 2; ++a) multiply(writers, a, kResiduals, state_grad);
  }
};

}  // namespace linattn::cuda::attention::gated::raw
