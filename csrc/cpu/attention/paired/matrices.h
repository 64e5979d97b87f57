// Matrices of bfloat16 pairs, and their products. An operand is paired along the summed index.
#pragma once

#include "cpu/pair_gemm.h"
#include "cpu/tiles/pairs.h"
#include "cpu/tiles/product.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// Pairs each two neighbouring rows, each times factor(row).
template <class Factor>
LINATTN_INLINE void pair_rows(View<float> from, int rows, int columns, View<float> to,
                              Factor factor) {
  for (int r = 0; r < rows; r += 2) {
    const float even = factor(r);
    const float odd = factor(r + 1);
    for (int c = 0; c < columns; c += kLanes<float>)
      store(to[r / 2] + c, pair_lanes(load(from[r] + c) * even, load(from[r + 1] + c) * odd));
  }
}

inline void pair_rows(const Matrix<float>& from, View<float> to) {
  pair_rows(from, from.rows, from.columns, to, [](int) LINATTN_LAMBDA { return 1.0F; });
}

// Pairs the neighbouring columns, each row times factor(row), and transposes them. It fills a
// padded number of rows.
template <class Factor>
LINATTN_INLINE void pair_columns(const Matrix<float>& matrix, View<float> to, Factor factor) {
  constexpr int kN = kLanes<float>;
  const View<float> from = matrix;
  const int columns = matrix.columns;
  for (int first = 0; first < matrix.rows; first += kN) {
    for (int c = 0; c < columns; c += 2 * kN) {
      const int second = c + kN < columns ? kN : 0;  // a repeat, which no product reaches
      Vec<float> square[kN];
      const float* row = from[first] + c;
      each<kN>([&](int i) LINATTN_LAMBDA {
        square[i] =
            pair_neighbours(load(row) * factor(first + i), load(row + second) * factor(first + i));
        row += from.stride;
      });
      transpose<float>(square);
      float* at = to[c / 2] + first;
      each<kN>([&](int i) LINATTN_LAMBDA {
        store(at, square[i]);
        at += to.stride;
      });
    }
  }
}

inline void pair_columns(const Matrix<float>& from, View<float> to) {
  pair_columns(from, to, [](int) LINATTN_LAMBDA { return 1.0F; });
}

// Calls visit(sum, its row, its place in `matrix`) for each vector of a tile.
template <int kRows, int kVectors, class Visit>
LINATTN_INLINE void for_each_sum(Tile<float, kRows, kVectors>& tile, View<float> matrix,
                                 Visit visit) {
  float* at = matrix[tile.row] + tile.column;
  each<kRows>([&](int r) LINATTN_LAMBDA {
    each<kVectors>([&](int v) LINATTN_LAMBDA {
      visit(tile.sums[r][v], tile.row + r, at + v * kLanes<float>);
    });
    at += matrix.stride;
  });
}

// Multiplies each row of a tile by its factor.
template <int kRows, int kVectors>
LINATTN_INLINE void scale_rows(Tile<float, kRows, kVectors>& tile, const float* factors) {
  each<kRows>([&](int r) LINATTN_LAMBDA {
    each<kVectors>([&](int v) LINATTN_LAMBDA { tile.sums[r][v] *= (factors + tile.row)[r]; });
  });
}

// Multiplies matrices of floats or of pairs, tile by tile. Pairs go to the lent product, if any.
class TileProducts {
 public:
  // The sizes are the largest that a product will have.
  TileProducts(const PairGemm& gemm, int rows, int pairs, Lookahead& ahead)
      : gemm_(gemm),
        ahead_(ahead),
        left_(gemm.multiply != nullptr ? rows : 0, pairs),
        sums_(left_.rows, kRegisters / 8 * kLanes<float>) {}
  ~TileProducts() {
    if (gemm_.release != nullptr) gemm_.release();
  }
  TileProducts(const TileProducts&) = delete;
  TileProducts& operator=(const TileProducts&) = delete;

  bool lends_pairs() const { return gemm_.multiply != nullptr; }

  // Calls finish(tile) for the tiles of left^T right that hold its first `needed` rows. Both have
  // `inner` rows, and `left` has room for a padded number.
  template <class Product, class Finish>
  LINATTN_INLINE void multiply(View<float> left, View<float> right, int inner, int rows, int needed,
                               int columns, Finish finish) {
    const bool lent = Product::kTerms == 2 && lends_pairs();
    if (lent) transpose_into<float>(left, padded(inner), rows, left_);
    for_each_band<float>(columns, [&]<int kVectors>(Band<float, kVectors> band) LINATTN_LAMBDA {
      if (lent) {
        gemm_.multiply(rows, kVectors * kLanes<float>, inner, {left_.data, left_.stride},
                       {right.data + band.column, right.stride}, {sums_.data, sums_.stride});
      }
      band.for_each_tile(rows, [&](auto tile) LINATTN_LAMBDA {
        if (tile.row >= needed) return;
        if (lent) {
          Lookahead::Run run = ahead_.next();
          each<Lookahead::kRunLines>([&](int) LINATTN_LAMBDA { run.prefetch_one(); });
          for_each_sum(tile, {sums_.data - band.column, sums_.stride},
                       [](Vec<float>& sum, int, float* at) LINATTN_LAMBDA { sum = load(at); });
        } else {
          add_product<Product>(tile, {left}, right, inner);
        }
        finish(tile);
      });
    });
  }

 private:
  // Prefetches one line in each step, until the next chunk is complete.
  template <class Product, int kRows, int kVectors>
  LINATTN_INLINE void add_product(Tile<float, kRows, kVectors>& tile, Transposed<float> left,
                                  View<float> right, int inner) {
    int done = 0;
    while (done < inner) {
      Lookahead::Run run = ahead_.next();
      if (run.stride == 0) break;
      const int steps = lesser(Lookahead::kRunLines, inner - done);
      for (int line = steps; line < Lookahead::kRunLines; ++line) run.prefetch_one();
#pragma GCC unroll 2
      for (const int end = done + steps; done < end; ++done) {
        run.prefetch_one();
        tile.add_product(left, right, done, done + 1, Product{});
      }
    }
    tile.add_product(left, right, done, inner, Product{});
  }

  const PairGemm gemm_;
  Lookahead& ahead_;
  Matrix<float> left_;  // transposed, for the lent product
  Matrix<float> sums_;  // one band of its result
};

// Stores a tile's rows in pairs.
template <int kRows, int kVectors>
LINATTN_INLINE void store_pairs(const Tile<float, kRows, kVectors>& tile, View<float> to) {
  float* at = to[tile.row / 2] + tile.column;
  each<kRows / 2>([&](int r) LINATTN_LAMBDA {
    each<kVectors>([&](int v) LINATTN_LAMBDA {
      store(at + v * kLanes<float>, pair_lanes(tile.sums[2 * r][v], tile.sums[2 * r + 1][v]));
    });
    at += to.stride;
  });
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
