// What the forward and backward passes share: a task's own tokens, in strips of kChunk, meet the
// other tokens a tile at a time.
//
// Scores are [other, own]. So a vector holds neighbouring own tokens, and the softmax needs no sum
// across lanes. Each strip takes only the rows of a tile that it meets, which wastes little on a
// narrow window.
#pragma once

#include "cpu/tiles/exp.h"
#include "cpu/tiles/product.h"
#include "cpu/window/rows.h"

namespace linattn::cpu::window::LINATTN_ISA {

inline constexpr int kStrips = kBlock / kChunk;
inline constexpr int kTileRows = 192;
inline constexpr int kRowStep = 8;  // scores are formed for a multiple of this many rows

// One operand of a task's tokens, in scratch memory.
template <class T>
class Operands {
 public:
  // Without `uses_own`, only the other tokens have it.
  Operands(Operand operand, int width, bool uses_own)
      : operand_(operand),
        others_(kTileRows + kRowStep, width),
        strip_(width),
        columns_(uses_own ? kStrips * padded(width) : 0, kChunk) {}

  template <class OwnTask>
  void load_own(const OwnTask& task) {
    for (int first = 0; first < task.size(); first += kChunk) {
      for (int i = 0; i < kChunk; ++i) {
        if (first + i < task.size()) {
          read(task.own_row(operand_, first + i), strip_.width, strip_[i]);
        } else {
          strip_.clear_row(i);
        }
      }
      transpose_into<T>(strip_, kChunk, strip_.columns, own(first));
    }
  }

  template <class OwnTask>
  void load_others(const OwnTask& task, int run, Range tile) {
    for (int j = 0; j < tile.size(); ++j)
      read(task.other_row(operand_, run, tile.begin + j), others_.width, others_[j]);
  }

  int width() const { return others_.width; }
  View<T> others(int first) const { return {others_[first], others_.stride}; }
  // The strip that starts at own token `first`, with a column for each token.
  View<T> own(int first) const {
    return {columns_[first / kChunk * strip_.columns], columns_.stride};
  }

 private:
  Operand operand_;
  Matrix<T> others_;
  TokenRows<T> strip_;
  Matrix<T> columns_;
};

// Where a strip meets a tile.
template <class T>
struct Meeting {
  int first_own;    // of the strip
  int first_other;  // the first row of the tile that any of its tokens meets
  int rows;         // from there on, rounded up to kRowStep
  // For each own token, the rows that it meets, counted from first_other.
  T begin[kChunk];
  T end[kChunk];

  // to[j][i] = scale other_j . own_i, and `unseen` where they do not meet.
  __attribute__((noinline)) void multiply(const Operands<T>& operands, T scale, T unseen,
                                          View<T> to) const {
    for_each_tile<T>(rows, kChunk, [&](auto tile) LINATTN_LAMBDA {
      tile.add_product(operands.others(first_other), operands.own(first_own), 0, operands.width());
      tile.store_to(to, [&](Vec<T> sum, int j, int i) LINATTN_LAMBDA {
        const Vec<T> started = load(begin + i) <= T(j) ? sum * scale : splat(unseen);
        return load(end + i) > T(j) ? started : splat(unseen);
      });
    });
  }

  // sums[own i] = kept[i] sums[own i] + sum_j weights[j][i] other_j. A null `kept` stands for ones.
  __attribute__((noinline)) void accumulate(View<T> weights, const Operands<T>& operands,
                                            const T* kept, const Matrix<T>& sums) const {
    const View<T> strip{sums[first_own], sums.stride};
    for_each_tile<T>(kChunk, sums.columns, [&](auto tile) LINATTN_LAMBDA {
      tile.add_product(Transposed<T>{weights}, operands.others(first_other),
                       static_cast<int>(begin[tile.row]),
                       static_cast<int>(end[tile.row_end() - 1]));
      tile.store_to(strip, [&](Vec<T> sum, int i, int c) LINATTN_LAMBDA {
        return sum + load(strip[i] + c) * (kept == nullptr ? 1 : kept[i]);
      });
    });
  }

  // Replaces each score with finish(exp(score - shift(j, i)), j, i), where i is a vector's first.
  template <class Shift, class Finish>
  LINATTN_INLINE void exponentiate(View<T> scores, Shift shift, Finish finish) const {
    constexpr int kAtOnce = 4;
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      for (int j = 0; j < rows; j += kAtOnce) {
        Vec<T> x[kAtOnce];
        each<kAtOnce>([&](int r)
                          LINATTN_LAMBDA { x[r] = load(scores[j + r] + i) - shift(j + r, i); });
        exp_nonpositive<T>(x);
        each<kAtOnce>([&](int r)
                          LINATTN_LAMBDA { store(scores[j + r] + i, finish(x[r], j + r, i)); });
      }
    }
  }
};

// Calls load(run, tile) for each tile of other tokens, and then meet(meeting) for its strips.
template <class T, class OwnTask, class Load, class Meet>
LINATTN_INLINE void for_each_meeting(const OwnTask& task, Load load_tile, Meet meet) {
  const int own_count = round_up(task.size(), kChunk);
  for (int run = 0; run < task.runs(); ++run) {
    const Range all = task.all_others(run);
    if (all.size() == 0) continue;
    Range met[kBlock];
    for (int own = 0; own < own_count; ++own) met[own] = task.others(run, own);
    for (std::int64_t n = 0; n * kTileRows < all.size(); ++n) {
      const Range tile = all.slice(n, kTileRows);
      load_tile(run, tile);
      for (int first = 0; first < own_count; first += kChunk) {
        const std::int64_t begin = greater(met[first].begin, tile.begin);
        const std::int64_t end = lesser(met[first + kChunk - 1].end, tile.end);
        if (begin >= end) continue;
        Meeting<T> meeting{first,
                           static_cast<int>(begin - tile.begin),
                           round_up(static_cast<int>(end - begin), kRowStep),
                           {},
                           {}};
        for (int i = 0; i < kChunk; ++i) {
          meeting.begin[i] = T(clamped(met[first + i].begin, begin, end) - begin);
          meeting.end[i] = T(clamped(met[first + i].end, begin, end) - begin);
        }
        meet(meeting);
      }
    }
  }
}

}  // namespace linattn::cpu::window::LINATTN_ISA
