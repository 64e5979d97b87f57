// The four matrix products that every pass is made of.
//
// A sweep has writers, whose (key, value) rows go into a state, and readers, who see the state as
// it was before the chunk plus the writers of the chunk up to themselves. Which tensors play these
// parts differs from pass to pass. Scores are [writer, reader].
#pragma once

#include "cpu/lookahead.h"
#include "cpu/tile.h"

namespace linattn::cpu::LINATTN_ISA {

// Which writers of its own chunk a reader sees.
enum class Sees : std::uint8_t { kNone, kEarlier, kLater };

// scores[j][i] = writers[j] . readers[i] + bias[j] where i sees j, and exactly 0 elsewhere.
template <class T>
void score(const TokenRows<T>& writers, const TokenColumns<T>& readers, Sees sees,
           Matrix<T>& scores, Lookahead& ahead, const T* bias = nullptr) {
  const T order = sees == Sees::kEarlier ? 1 : -1;
  for_each_tile<T>(kChunk, kChunk, [&](auto tile) LINATTN_LAMBDA {
    ahead.advance();
    tile.add_product(View<T>(writers), readers, 0, readers.rows);
    tile.store_to(scores, [&](Vec<T> sum, int j, int i) LINATTN_LAMBDA {
      if (bias != nullptr) sum += bias[j];
      return lane_numbers<T>() * order >= T(j - i) * order ? sum : Vec<T>{};
    });
  });
}

// out[i] = weights[i] * (readers[i]^T state + sum_j scores[j][i] values[j])
template <class T>
void read_values(const TokenColumns<T>& readers, const Matrix<T>& state, const Matrix<T>& scores,
                 const TokenRows<T>& values, Sees sees, const T* weights, TokenRows<T>& out,
                 Lookahead& ahead) {
  for_each_tile<T>(kChunk, out.columns, [&](auto tile) LINATTN_LAMBDA {
    ahead.advance();
    if (sees != Sees::kNone) {
      tile.add_product(Transposed<T>{scores}, values, sees == Sees::kEarlier ? 0 : tile.row,
                       sees == Sees::kEarlier ? tile.row_end() : kChunk);
    }
    tile.add_product(Transposed<T>{readers}, state, 0, state.rows);
    tile.store_to(out, [&](Vec<T> sum, int i, int)
                           LINATTN_LAMBDA { return weights == nullptr ? sum : sum * weights[i]; });
  });
}

// out[:, i] = state readers[i] + sum_j scores[j][i] keys[j]
template <class T>
void read_keys(const TokenColumns<T>& readers, const Matrix<T>& state, const Matrix<T>& scores,
               const TokenRows<T>& keys, Sees sees, TokenColumns<T>& out, Lookahead& ahead) {
  for_each_tile<T>(out.rows, kChunk, [&](auto tile) LINATTN_LAMBDA {
    ahead.advance();
    if (sees != Sees::kNone) tile.add_product(Transposed<T>{keys}, scores, 0, kChunk);
    tile.add_product(View<T>(state), readers, 0, readers.rows);
    tile.store_to(out, [](Vec<T> sum, int, int) LINATTN_LAMBDA { return sum; });
  });
}

// state += sum_j keys[j] values[j]^T. The chunk is summed from zero and then added, which is ten
// times more accurate on long sequences than adding token by token.
template <class T>
void write(const TokenRows<T>& keys, const TokenRows<T>& values, Matrix<T>& state,
           Lookahead& ahead) {
  const View<T> to = state;
  for_each_tile<T>(state.rows, state.columns, [&](auto tile) LINATTN_LAMBDA {
    ahead.advance();
    tile.add_product(Transposed<T>{keys}, values, 0, kChunk);
    tile.store_to(to,
                  [&](Vec<T> sum, int r, int c) LINATTN_LAMBDA { return load(to[r] + c) + sum; });
  });
}

}  // namespace linattn::cpu::LINATTN_ISA
