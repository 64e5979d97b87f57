// One pass of a few tokens over a state in the caller's memory.
//
// A pass goes over blocks of rows, and within a block over panels of a few vectors' width. What
// belongs to a panel's columns stays in registers, and what belongs to a row is broadcast.
#pragma once

#include "cpu/attention/step_state.h"
#include "cpu/attention/token_decay.h"
#include "cpu/tiles/lane_sums.h"
#include "cpu/tiles/pairs.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A pass forms `reads` reads of the state as it was, and adds `writes` products of a key and a
// value to it.
struct PassKind {
  static constexpr int kMost = 4;  // of either

  int reads = 0;
  int writes = 0;
  bool decays = false;
};

// The operands along K are padded with zeros to whole vectors.
template <class T>
struct PassOperands {
  StateShape shape;
  bool has_pairs;  // whether the processor rounds to bfloat16 by itself
  const StateMatrix* from;
  const StateMatrix* to;  // in the same dtype; it may be `from`
  const std::byte* next;  // the state that will be read after this one
  const T* const* readers;
  T* const* results;  // S^T readers[i]
  const T* const* keys;
  const T* const* values;
  TokenDecay<T> decay;
};

// A state in half precision needs rows of a multiple of this many numbers.
inline constexpr int kHalfPanel = 4 * kLanes<float>;

template <class T, class Stored, PassKind kKind, bool kValuesFirst>
class TokenPass {
 public:
  __attribute__((noinline)) static void run(const PassOperands<T>& operands) {
    TokenPass(operands).sweep();
  }

 private:
  static constexpr int kReads = kKind.reads;
  static constexpr int kWrites = kKind.writes;
  static constexpr int kMost = PassKind::kMost;
  static constexpr bool kIsHalf = sizeof(Stored) == 2;
  static constexpr bool kIsFull = kReads == kMost || kWrites == kMost;
  // Vectors in the widest panel; SSE would spill 8.
  static constexpr int kWide = kIsFull ? kRegisters / 8 : kFuses && !kIsHalf ? 8 : 4;
  static constexpr int kBlock = 64;  // rows
  static constexpr int kBytesAhead = kIsFull ? 8192 : 4096;

  // kCount vectors of a block's rows. One that is not whole has only `width` columns.
  template <int kCount, bool kIsWhole = true>
  struct Panel {
    static constexpr int kVectors = kCount;

    int first_row = 0;
    int end_row = 0;
    int column = 0;
    int width = kCount * kLanes<T>;

    LINATTN_INLINE Vec<T> get(const Stored* row, int i) const {
      Vec<T> x = kIsWhole ? load(row + i * kLanes<T>) : load_some<T>(row, width);
#if defined(__AVX2__) && !defined(__clang__)
      asm("" : "+v"(x));  // GCC would load it again for each use
#endif
      return x;
    }

    // Stores make(i) as each vector of a row.
    template <class Make>
    LINATTN_INLINE void put(Stored* row, bool has_pairs, Make make) const {
      if constexpr (std::is_same_v<Stored, BFloat16> && kVectorBytes == 64) {
        if (has_pairs) {
          return each<kCount / 2>([&](int i) LINATTN_LAMBDA {
            const Vec<T> first = make(2 * i);
            const Vec<T> both = pair_neighbours(first, make(2 * i + 1));
            std::memcpy(row + 2 * i * kLanes<T>, &both, sizeof both);
          });
        }
      }
      each<kCount>([&](int i) LINATTN_LAMBDA {
        kIsWhole ? store(row + i * kLanes<T>, make(i)) : store_some<T>(row, make(i), width);
      });
    }

    LINATTN_INLINE Vec<T> of(const T* operand, int i) const {
      return load(operand + column + i * kLanes<T>);
    }
  };

  // The pointers are copied, since a store in half precision could alias them.
  LINATTN_INLINE explicit TokenPass(const PassOperands<T>& operands)
      : x_(operands),
        decay_{x_.decay.kept, x_.decay.rate, x_.decay.mask},
        ahead_(kReads > 0 ? x_.from->data + kBytesAhead : x_.next) {
    each<kReads>([&](int n) LINATTN_LAMBDA { readers_[n] = x_.readers[n]; });
    each<kWrites>([&](int n) LINATTN_LAMBDA {
      keys_[n] = x_.keys[n];
      values_[n] = x_.values[n];
    });
  }

  LINATTN_INLINE void sweep() {
    const int rows = x_.shape.rows;
    const int width = x_.shape.width;
    // Rows of several panels come in small blocks, so that memory is still read nearly in order.
    constexpr int kSmallBlock = kIsFull || kIsHalf ? 32 : kValuesFirst ? 16 : 256 / kVectorBytes;
    const bool is_wide = width > kWide * kLanes<T>;
    const int block = is_wide ? kSmallBlock : kBlock;
    const int blocks = is_wide ? ceil_div(rows, kSmallBlock) : ceil_div(rows, kBlock);
    for (int b = 0; b < blocks; ++b) {
      // A pass that only writes follows one that read, whose last rows are still in the cache.
      const int first = (kReads == 0 ? blocks - 1 - b : b) * block;
      const int end = lesser(first + block, rows);
      Vec<T> partial[kMost][kBlock];
      int c = 0;
      const auto visit = [&](auto panel) LINATTN_LAMBDA {
        if constexpr (kValuesFirst) {
          sweep_values(panel, partial);
        } else {
          sweep_keys(panel);
        }
      };
      const auto visit_all = [&]<int kCount>(Panel<kCount> panel) LINATTN_LAMBDA {
        for (; c + panel.width <= width; c += panel.width) visit(Panel<kCount>{first, end, c});
      };
      visit_all(Panel<kWide>{});
      if constexpr (kWide > 4) visit_all(Panel<4>{});
      if constexpr (!kIsHalf) {
        visit_all(Panel<1>{});
        if (c < width) visit(Panel<1, false>{first, end, c, width - c});
      }
      for (int n = 0; kValuesFirst && n < kReads; ++n)
        sum_rows<T>(partial[n], end - first, x_.results[n] + first);
    }
  }

  // Calls visit(row, map) for each of a panel's rows, where map(update) replaces each vector of the
  // row by update(i, vector) if the pass writes.
  //
  // A pass that reads prefetches its own later rows, unless it has so little to compute that the
  // processor does better. One that only writes finds its rows in the cache, and prefetches the
  // next state: all of it if it has the time, and otherwise the first quarter, from where the
  // processor goes on by itself.
  template <class Panel, class Visit>
  LINATTN_INLINE void for_each_row(Panel panel, Visit visit) {
    constexpr int kBytes = Panel::kVectors * kLanes<T> * sizeof(Stored);
    constexpr bool kIsBusy = kIsFull || kIsHalf || (kWrites > 0 && kReads + kWrites > 1);
    constexpr int kAhead = kIsBusy ? kBytes : kWrites > 0 ? kBytes / 4 : 0;
    constexpr int kLocality = kReads > 0 || kWrites == 2 ? 3 : 2;
    const std::int64_t from_stride = x_.from->stride;
    const std::int64_t to_stride = kWrites > 0 ? x_.to->stride : 0;
    const bool has_pairs = x_.has_pairs;
    const std::byte* from = x_.from->row(panel.first_row) + panel.column * sizeof(Stored);
    std::byte* to = nullptr;
    if (kWrites > 0) to = x_.to->row(panel.first_row) + panel.column * sizeof(Stored);
    for (int r = panel.first_row; r < panel.end_row; ++r) {
      each<ceil_div(kAhead, kCacheLine)>([&](int line) LINATTN_LAMBDA {
        __builtin_prefetch(ahead_ + line * kCacheLine, 0, kLocality);
      });
      visit(r, [&](auto update) LINATTN_LAMBDA {
        const auto make = [&](int i) LINATTN_LAMBDA {
          return update(i, panel.get(reinterpret_cast<const Stored*>(from), i));
        };
        if constexpr (kWrites > 0) {
          panel.put(reinterpret_cast<Stored*>(to), has_pairs, make);
        } else {
          each<Panel::kVectors>(make);
        }
      });
      from += from_stride;
      if (kWrites > 0) to += to_stride;
      ahead_ += kAhead;
    }
  }

  // One vector of the new state. Each write is the product of a row's number and a column's.
  LINATTN_INLINE static Vec<T> updated(Vec<T> state, Vec<T> kept, Vec<T> rate,
                                       const Vec<T> (&of_row)[kMost],
                                       const Vec<T> (&of_column)[kMost]) {
    return [&]<int... N>(std::integer_sequence<int, N...>) LINATTN_LAMBDA {
      if (kKind.decays) return decayed(state, kept, rate, of_row[N] * of_column[N]...);
      return (state + ... + (of_row[N] * of_column[N]));
    }(std::make_integer_sequence<int, kWrites>{});
  }

  // Each row is a key channel, and adds to all of a read.
  template <class Panel>
  LINATTN_INLINE void sweep_keys(Panel panel) {
    Vec<T> sums[Panel::kVectors][kMost] = {};
    Vec<T> values[Panel::kVectors][kMost] = {};
    each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
      each<kWrites>([&](int n) LINATTN_LAMBDA { values[i][n] = panel.of(values_[n], i); });
      if (panel.first_row == 0) return;
      each<kReads>([&](int n) LINATTN_LAMBDA { sums[i][n] = panel.of(x_.results[n], i); });
    });
    for_each_row(panel, [&](int r, auto map) LINATTN_LAMBDA {
      Vec<T> readers[kMost] = {};
      Vec<T> keys[kMost] = {};
      each<kReads>([&](int n) LINATTN_LAMBDA { readers[n] = splat(readers_[n][r]); });
      each<kWrites>([&](int n) LINATTN_LAMBDA { keys[n] = splat(keys_[n][r]); });
      const Vec<T> kept = kKind.decays ? splat(decay_.kept[r & decay_.mask]) : Vec<T>{};
      const Vec<T> rate = kKind.decays ? splat(decay_.rate[r & decay_.mask]) : Vec<T>{};
      map([&](int i, Vec<T> state) LINATTN_LAMBDA {
        each<kReads>([&](int n) LINATTN_LAMBDA { sums[i][n] += state * readers[n]; });
        return updated(state, kept, rate, keys, values[i]);
      });
    });
    each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
      each<kReads>([&](int n) LINATTN_LAMBDA {
        store(x_.results[n] + panel.column + i * kLanes<T>, sums[i][n]);
      });
    });
  }

  // Each row is a value channel, and gives one number of a read: the sum of its partial's lanes.
  template <class Panel>
  LINATTN_INLINE void sweep_values(Panel panel, Vec<T> (&partial)[kMost][kBlock]) {
    Vec<T> readers[Panel::kVectors][kMost] = {};
    Vec<T> keys[Panel::kVectors][kMost] = {};
    Vec<T> kept[Panel::kVectors] = {};
    Vec<T> rate[Panel::kVectors] = {};
    each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
      each<kReads>([&](int n) LINATTN_LAMBDA { readers[i][n] = panel.of(readers_[n], i); });
      each<kWrites>([&](int n) LINATTN_LAMBDA { keys[i][n] = panel.of(keys_[n], i); });
      if (!kKind.decays) return;
      kept[i] = decay_.kept_at(panel.column + i * kLanes<T>);
      rate[i] = decay_.rate_at(panel.column + i * kLanes<T>);
    });
    for_each_row(panel, [&](int r, auto map) LINATTN_LAMBDA {
      Vec<T> sums[kMost] = {};
      Vec<T> values[kMost] = {};
      each<kWrites>([&](int n) LINATTN_LAMBDA { values[n] = splat(values_[n][r]); });
      each<kReads>([&](int n) LINATTN_LAMBDA {
        if (panel.column > 0) sums[n] = partial[n][r - panel.first_row];
      });
      map([&](int i, Vec<T> state) LINATTN_LAMBDA {
        each<kReads>([&](int n) LINATTN_LAMBDA { sums[n] += state * readers[i][n]; });
        return updated(state, kept[i], rate[i], values, keys[i]);
      });
      each<kReads>([&](int n) LINATTN_LAMBDA { partial[n][r - panel.first_row] = sums[n]; });
    });
  }

  const PassOperands<T>& x_;
  const TokenDecay<T> decay_;
  const T* readers_[kMost];
  const T* keys_[kMost];
  const T* values_[kMost];
  const std::byte* ahead_;  // the next line to prefetch
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
