// The matrix products that every pass is made of.
//
// A sweep has writers, whose (key, value) rows go into a state, and readers, who see the state as
// it was before the chunk plus the writers of the chunk up to themselves. Which tensors play these
// parts differs from pass to pass. Scores are [writer, reader].
#pragma once

#include "base/gates.h"
#include "base/sequences.h"
#include "cpu/tiles/product.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// Which writers of its own chunk a reader sees.
enum class Sees : std::uint8_t { kNone, kEarlier, kLater };

LINATTN_INLINE constexpr Sees sees_of(Sweep sweep) {
  return sweep == Sweep::kForward ? Sees::kEarlier : Sees::kLater;
}

// The rows of a chunk that may hold a token. The products skip the others, which are zeros: that
// changes no bit of a result, and makes a chunk of one token cheap.
struct UsedRows {
  int begin = 0;
  int end = kChunk;

  LINATTN_INLINE bool are_all() const { return end - begin == kChunk; }

  // The inner size of a reading's tile: `count`, or 0 if none of the tile's rows is used.
  LINATTN_INLINE int inner(const auto& tile, int count) const {
    return tile.row < end && tile.row_end() > begin ? count : 0;
  }
};

// How a write joins what is in the state: join(before, added, row, column).
struct NoDecay {
  LINATTN_INLINE static NoDecay transposed() { return {}; }

  template <class Lanes>
  LINATTN_INLINE Lanes operator()(Lanes before, Lanes added, int /*row*/, int /*column*/) const {
    return before + added;
  }
};

// A DecayFactor for each key channel. Those are the rows of a state, or the columns of its
// transpose.
template <class T, bool kTransposed = false>
struct ChannelDecays {
  const T* high;
  const T* low;

  LINATTN_INLINE ChannelDecays<T, true> transposed() const { return {high, low}; }

  LINATTN_INLINE Vec<T> operator()(Vec<T> before, Vec<T> added, int row, int column) const {
    if (kTransposed)
      return DecayFactor<Vec<T>>{load(high + column), load(low + column)}(before, added);
    return DecayFactor<T>{high[row], low[row]}(before, added);
  }
};

// scores[j][i] = writers[j] . readers[i] + bias[j] where i sees j, and exactly 0 elsewhere.
template <class T>
void score(const TokenRows<T>& writers, const TokenColumns<T>& readers, Sees sees,
           Matrix<T>& scores, const T* bias = nullptr) {
  const T order = sees == Sees::kEarlier ? 1 : -1;
  const auto fill = [&](auto tile) LINATTN_LAMBDA {
    tile.add_product(View<T>(writers), readers, 0, readers.rows);
    tile.store_to(scores, [&](Vec<T> sum, int j, int i) LINATTN_LAMBDA {
      if (bias != nullptr) sum += bias[j];
      return lane_numbers<T>() * order >= T(j - i) * order ? sum : Vec<T>{};
    });
  };
  if constexpr (kLanes<T> == kChunk / 2) {  // the unseen quarter stays as it began, zero
    constexpr int kHalf = kChunk / 2;
    const int seen_by_all = sees == Sees::kEarlier ? 0 : kHalf;
    for (int r = 0; r < kHalf; r += 4) fill(Tile<T, 4, 2>{seen_by_all + r, 0});
    fill(Tile<T, kHalf, 1>{kHalf - seen_by_all, kHalf - seen_by_all});
  } else {
    for_each_tile<T>(kChunk, kChunk, fill);
  }
}

// Some columns of state += sum_j keys[j] values[j]^T. The chunk is summed from zero and then added,
// which is ten times more accurate on long sequences than adding token by token.
template <class T, int kVectors, class Join>
LINATTN_INLINE void write_band(Band<T, kVectors> band, View<T> keys, View<T> values, int rows,
                               View<T> state, Lookahead& ahead, Join join, UsedRows used) {
  band.for_each_tile(rows, [&](auto tile) LINATTN_LAMBDA {
    if (used.are_all()) [[likely]] {
      tile.add_product(Transposed<T>{keys}, values, kChunk, ahead);
    } else {
      tile.add_product(Transposed<T>{keys}, values, used.begin, used.end);
    }
    tile.store_to(state, [&](Vec<T> sum, int r, int c)
                             LINATTN_LAMBDA { return join(load(state[r] + c), sum, r, c); });
  });
}

template <class T, class Join = NoDecay>
void write(const TokenRows<T>& keys, const TokenRows<T>& values, Matrix<T>& state, Lookahead& ahead,
           Join join = {}, UsedRows used = {}) {
  for_each_band<T>(state.columns, [&](auto band) LINATTN_LAMBDA {
    write_band<T>(band, keys, values, state.rows, state, ahead, join, used);
  });
}

// out[i] = weights[i] * (readers[i]^T state + sum_j scores[j][i] values[j]). In a causal pass the
// chunk is then written into the state, each band while it is still in the cache.
template <class T, class Join = NoDecay>
__attribute__((noinline)) void read_then_write(const TokenColumns<T>& readers,
                                               const TokenRows<T>& keys, const TokenRows<T>& values,
                                               const Matrix<T>& scores, Sees sees, const T* weights,
                                               Matrix<T>& state, TokenRows<T>& out,
                                               Lookahead& ahead, Join join = {},
                                               UsedRows used = {}) {
  for_each_band<T>(state.columns, [&](auto band) LINATTN_LAMBDA {
    band.for_each_tile(kChunk, [&](auto tile) LINATTN_LAMBDA {
      if (sees != Sees::kNone) {
        tile.add_product(Transposed<T>{scores}, values, sees == Sees::kEarlier ? 0 : tile.row,
                         sees == Sees::kEarlier ? tile.row_end() : kChunk);
      }
      tile.add_product(Transposed<T>{readers}, state, used.inner(tile, state.rows), ahead);
      tile.store_to(out, [&](Vec<T> sum, int i, int) LINATTN_LAMBDA {
        return weights == nullptr ? sum : sum * weights[i];
      });
    });
    if (sees != Sees::kNone)
      write_band<T>(band, keys, values, state.rows, state, ahead, join, used);
  });
}

// out[i] = readers[i]^T state
template <class T>
__attribute__((noinline)) void read(const TokenColumns<T>& readers, View<T> state,
                                    TokenRows<T>& out, Lookahead& ahead, UsedRows used = {}) {
  for_each_tile<T>(kChunk, out.columns, [&](auto tile) LINATTN_LAMBDA {
    tile.add_product(Transposed<T>{readers}, state, used.inner(tile, readers.rows), ahead);
    tile.store_to(out, [](Vec<T> sum, int, int) LINATTN_LAMBDA { return sum; });
  });
}

// out[:, i] = state readers[i] + bias + sum_j scores[j][i] keys[j]
template <class T>
void read_keys(const TokenColumns<T>& readers, View<T> state, const T* bias,
               const Matrix<T>& scores, const TokenRows<T>& keys, Sees sees, TokenColumns<T>& out,
               Lookahead& ahead) {
  for_each_tile<T>(out.rows, kChunk, [&](auto tile) LINATTN_LAMBDA {
    if (sees != Sees::kNone) tile.add_product(Transposed<T>{keys}, scores, 0, kChunk);
    tile.add_product(state, readers, readers.rows, ahead);
    tile.store_to(out, [=](Vec<T> sum, int k, int) LINATTN_LAMBDA { return sum + bias[k]; });
  });
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
