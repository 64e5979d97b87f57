// A chunk's tokens in a sweeping warp, and their products with the chunk's triangles.
#pragma once

#include "cuda/attention/gated/sweep/handover.cuh"

namespace linattn::cuda::attention::gated {

// V, r, the output or a gradient of them, transposed: rows are the warp's 16 values, and columns
// are tokens.
template <int kTiles>
struct Strip {
  Floats tiles[kTiles];

  template <class Make>
  LINATTN_DEVICE static Strip of(Make make) {
    Strip made;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) made.tiles[i] = make(i);
    return made;
  }

  LINATTN_DEVICE Floats& operator[](int i) { return tiles[i]; }
  LINATTN_DEVICE const Floats& operator[](int i) const { return tiles[i]; }

  LINATTN_DEVICE Strip operator+(const Strip& other) const {
    return of([&](int i) { return plus(tiles[i], other[i]); });
  }
  LINATTN_DEVICE Strip operator*(const RowValues& by_value) const {
    return of([&](int i) { return times(tiles[i], by_value); });
  }
  LINATTN_DEVICE Strip operator*(const TokenScalars<kTile * kTiles>& by_token) const {
    return of([&](int i) { return times(tiles[i], by_token.columns(i)); });
  }
};

// sum += M x, or in reverse M^T x, for the tile of a triangle M that joins these tiles of tokens.
template <Sweep kSweep, int kTerms, int kMatrixTerms, int kPairs>
LINATTN_DEVICE void add_tile_product(Floats& sum, int to,
                                     const StoredTile<kMatrixTerms> (&triangle)[kPairs],
                                     const Floats& x, int from) {
  add_product(sum, Split<kTerms>::from(x),
              kSweep == Sweep::kForward
                  ? triangle[pair_index(to, from)].load(Side::kRight)
                  : triangle[pair_index(from, to)].load_transposed(Side::kRight));
}

// sums + M x, or in reverse sums + M^T x. x is rounded to kTerms terms.
template <Sweep kSweep, int kTerms, int kTiles, class StoredTriangle>
LINATTN_DEVICE Strip<kTiles> plus_product(Strip<kTiles> sums, const StoredTriangle& triangle,
                                          const Strip<kTiles>& x) {
#pragma unroll
  for (int from = 0; from < kTiles; ++from) {
#pragma unroll
    for (int to = 0; to < kTiles; ++to) {
      if (kSweep == Sweep::kForward ? from <= to : to <= from)
        add_tile_product<kSweep, kTerms>(sums[to], to, triangle, x[from], from);
    }
  }
  return sums;
}

// (I + L)^-1 x, or in reverse (I + L)^-T x, by substitution from tile to tile; see kSolver.
template <Sweep kSweep, int kTiles, class StoredTriangle>
LINATTN_DEVICE Strip<kTiles> solve(const StoredTriangle& solver, Strip<kTiles> x) {
  Strip<kTiles> solved = {};
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    const int i = kSweep == Sweep::kForward ? n : kTiles - 1 - n;
    if (n == 1)
      add_tile_product<kSweep, 2>(x[i], i, solver, solved[kTiles - 1 - i], kTiles - 1 - i);
    add_tile_product<kSweep, 2>(solved[i], i, solver, x[i], i);
  }
  return solved;
}

}  // namespace linattn::cuda::attention::gated
