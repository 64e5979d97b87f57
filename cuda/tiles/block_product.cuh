// Products of panels on ordinary multiply-adds, by a block of kPanelThreads. A thread sums a tile
// of the result in registers, from operands that it loads by the pack.
#pragma once

#include "cuda/tiles/row_team.cuh"

namespace linattn::cuda {

// Where a thread's tiles lie. A warp covers all 8 rows and 4 of the 16 columns. Lanes 0 and 1 share
// a column, and lanes 0 and 2 a row: shared memory serves packs that are read in such pairs in half
// the time.
struct TilePlace {
  static constexpr int kRows = 8;
  static constexpr int kColumns = 16;
  static_assert(kRows * kColumns == kPanelThreads && kColumns == kPanelRows);

  int row;
  int column;

  LINATTN_DEVICE static TilePlace mine() {
    const int thread = reread::thread_index();
    return {thread % 2 + thread / 8 % 4 * 2, thread / 2 % 4 + thread / kWarp * 4};
  }
};

// Calls finish(i, j, left row i . right row j), for rows of `packs`.
template <class T, class Finish>
LINATTN_DEVICE void multiply_rows(Panel<T> left, Panel<T> right, int packs, Finish finish) {
  constexpr int kHeight = kPanelRows / TilePlace::kRows;
  const auto [row, column] = TilePlace::mine();
  Pack<T> sums[kHeight] = {};
#pragma unroll 4
  for (int p = 0; p < packs; ++p) {
    const Pack<T> other = right.pack(column, p);
#pragma unroll
    for (int r = 0; r < kHeight; ++r) sums[r] += other * left.pack(row + r * TilePlace::kRows, p);
  }
#pragma unroll
  for (int r = 0; r < kHeight; ++r) finish(row + r * TilePlace::kRows, column, sums[r].sum());
}

// Calls finish(i, p, pack p of row i of left right). Rows of `left` have `inner` packs, and those
// of `right` have `outer`.
template <class T, class Finish>
LINATTN_DEVICE void multiply(Panel<T> left, Matrix<T> right, int inner, int outer, Finish finish) {
  constexpr int kHeight = kPanelRows / TilePlace::kRows;
  constexpr int kSize = Pack<T>::kSize;
  const auto [row, column] = TilePlace::mine();
#pragma unroll 1
  for (int p = column; p < outer; p += TilePlace::kColumns) {
    Pack<T> sums[kHeight] = {};
#pragma unroll 4
    for (int n = 0; n < inner; ++n) {
      Pack<T> factors[kHeight];
#pragma unroll
      for (int r = 0; r < kHeight; ++r) factors[r] = left.pack(row + r * TilePlace::kRows, n);
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        const Pack<T> other = right.pack(n * kSize + e, p);
#pragma unroll
        for (int r = 0; r < kHeight; ++r) sums[r] += other * factors[r][e];
      }
    }
#pragma unroll
    for (int r = 0; r < kHeight; ++r) finish(row + r * TilePlace::kRows, p, sums[r]);
  }
}

// Sums w_j (left row j) (right row j)^T over j, from zero, where weights(n) is pack n of w. Each
// pack of `to` then becomes join(its row, its number, what it was, its part of that sum).
template <class T, class Weights, class Join>
LINATTN_DEVICE void add_outer_products(Panel<T> left, Panel<T> right, Weights weights, int inner,
                                       int outer, Matrix<T> to, Join join) {
  constexpr int kSize = Pack<T>::kSize;
  constexpr int kHeight = 8;
  const auto [row, column] = TilePlace::mine();
#pragma unroll 1
  for (int p = column; p < outer; p += TilePlace::kColumns) {
#pragma unroll 1
    for (int first = row; first < inner; first += TilePlace::kRows * kHeight / kSize) {
      // The pack of `left` that holds a row of the tile. Past the edge, the last stands in.
      const auto pack_of = [&](int r) { return first + r / kSize * TilePlace::kRows; };
      const auto bounded = [&](int r) { return lesser(pack_of(r), inner - 1); };
      Pack<T> sums[kHeight] = {};
#pragma unroll 1
      for (int n = 0; n < kPanelRows / kSize; ++n) {
        const Pack<T> some = weights(n);
#pragma unroll
        for (int e = 0; e < kSize; ++e) {
          const int j = n * kSize + e;
          const Pack<T> weighted = right.pack(j, p) * some[e];
#pragma unroll
          for (int r = 0; r < kHeight; ++r)
            sums[r] += weighted * left.pack(j, bounded(r))[r % kSize];
        }
      }
      // All loads come before the stores, which would hold them back.
#pragma unroll
      for (int r = 0; r < kHeight; ++r) {
        const int i = pack_of(r) * kSize + r % kSize;
        if (pack_of(r) < inner) sums[r] = join(i, p, to.pack(i, p), sums[r]);
      }
#pragma unroll
      for (int r = 0; r < kHeight; ++r) {
        if (pack_of(r) < inner) to.pack(pack_of(r) * kSize + r % kSize, p) = sums[r];
      }
    }
  }
}

}  // namespace linattn::cuda
