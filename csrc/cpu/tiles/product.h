// The tile product: a block of a matrix product, summed in registers.
#pragma once

#include "cpu/tiles/lookahead.h"

namespace linattn::cpu::LINATTN_ISA {

struct PlainProduct {
  static constexpr int kTerms = 1;  // of the sum, in one step

  template <class T>
  LINATTN_INLINE static void add(Vec<T>& sum, Vec<T> across, T factor) {
    sum += across * factor;
  }
};

template <class T, int kRows, int kVectors>
struct Tile {
  int row;
  int column;
  Vec<T> sums[kRows][kVectors] = {};

  LINATTN_INLINE int row_end() const { return row + kRows; }

  // Adds this tile of left * right, over the inner indices from `begin` up to `end`.
  template <class Left, class Product = PlainProduct>
  LINATTN_INLINE void add_product(Left left, View<T> right, int begin, int end,
                                  Product /*how*/ = {}) {
#pragma GCC unroll 2
    for (int inner = begin; inner < end; ++inner) {
      Vec<T> across[kVectors];
      LINATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) across[v] = load(right[inner] + column + v * kLanes<T>);
      LINATTN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const T factor = left(row + r, inner);
        LINATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) Product::add(sums[r][v], across[v], factor);
      }
    }
  }

  // The same over all `count` inner indices, a padded number, with prefetches between them.
  template <class Left, class Product = PlainProduct>
  LINATTN_INLINE void add_product(Left left, View<T> right, int count, Lookahead& ahead,
                                  Product how = {}) {
    constexpr int kSteps = kPad / Product::kTerms;
    constexpr int kStops = lesser(kSteps, Lookahead::kRunLines);
    for (int first = 0; first < count; first += kSteps) {
      Lookahead::Run run = ahead.next();
#pragma GCC unroll 2
      for (int inner = first; inner < first + kSteps; inner += kSteps / kStops) {
        for (int line = 0; line < Lookahead::kRunLines / kStops; ++line) run.prefetch_one();
        add_product(left, right, inner, inner + kSteps / kStops, how);
      }
    }
  }

  // to[row][column...] = finish(sums, row, column), for each vector of the tile.
  template <class Finish>
  LINATTN_INLINE void store_to(View<T> to, Finish finish) const {
    LINATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      LINATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int c = column + v * kLanes<T>;
        store(to[row + r] + c, finish(sums[r][v], row + r, c));
      }
    }
  }
};

// Columns that one tile spans.
template <class T, int kVectors>
struct Band {
  int column;

  // Covers a padded number of rows with zeroed tiles. Six rows of the widest band fill three
  // quarters of the registers.
  template <class Visit>
  LINATTN_INLINE void for_each_tile(int rows, Visit visit) const {
    int r = 0;
    if constexpr (kVectors == kRegisters / 8) {
      for (; rows - r >= 6 && rows - r != 8; r += 6) visit(Tile<T, 6, kVectors>{r, column});
      for (; r < rows; r += 4) visit(Tile<T, 4, kVectors>{r, column});
    } else {
      for (; r < rows; r += 8) visit(Tile<T, 8, kVectors>{r, column});
    }
  }
};

// A product goes band by band, so that its right factor's band stays in the first-level cache.
template <class T, class Visit>
LINATTN_INLINE void for_each_band(int columns, Visit visit) {
  constexpr int kWide = kRegisters / 8;
  int c = 0;
  for (; c + kWide * kLanes<T> <= columns; c += kWide * kLanes<T>) visit(Band<T, kWide>{c});
  if constexpr (kWide * kLanes<T> > kPad) {
    for (; c < columns; c += kPad) visit(Band<T, kPad / kLanes<T>>{c});
  }
}

template <class T, class Visit>
LINATTN_INLINE void for_each_tile(int rows, int columns, Visit visit) {
  for_each_band<T>(columns, [&](auto band) LINATTN_LAMBDA { band.for_each_tile(rows, visit); });
}

}  // namespace linattn::cpu::LINATTN_ISA
