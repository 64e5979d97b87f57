// One token's passes over a state in the caller's memory.
//
// A pass goes over blocks of rows, and within a block over panels of a few vectors' width. What
// belongs to a panel's columns stays in registers, and what belongs to a row is broadcast.
#pragma once

#include "cpu/attention/features.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A state's decay, plus what a token adds. See DecayFactor: a weak decay has `kept` = 1 and
// `rate` = expm1(g), and any other has 0 and exp(g).
template <class Vector, class... Added>
LINATTN_INLINE Vector decayed(Vector state, Vector kept, Vector rate, Added... added) {
  const Vector change = ((state * rate) + ... + added);
  if constexpr (kVectorBytes == 64) {  // a masked addition leaves the multipliers free
    return kept != 0 ? change + state : change;
  } else {
    return state * kept + change;
  }
}

// What the passes take and give. The operands along K are padded with zeros to whole vectors.
template <class T>
struct alignas(kVectorBytes) SweepOperands {
  // The excess keeps the operands' first columns in different sets of the cache.
  using Row = T[kMaxDim + 9 * kCacheLine / sizeof(T)];

  Row reads[2];  // S^T readers[i], of the state before the pass
  Row kept;      // each key channel's decay, as decayed() takes it
  Row rate;
  const T* readers[2] = {};
  const T* keys[2] = {};
  const T* values[2] = {};
};

// A state is read at `from` and written at `to`, which may be the same. Both have the strides of
// Problem::final. `next` is the state that will be read after this one.
struct StateAddresses {
  const std::byte* from;
  std::byte* to;
  const std::byte* next;
};

// A pass forms the first `readers` reads, and adds the first `writes` products of a key and a value
// to the state.
struct SweepKind {
  int readers = 0;
  int writes = 0;
  bool decays = false;
};

template <class T>
class TokenSweep {
 public:
  TokenSweep(const Problem& problem, SweepOperands<T>& operands)
      : problem_(problem), operands_(operands) {}

  template <SweepKind kKind>
  LINATTN_INLINE void run(const StateAddresses& state) {
    from_ = state.from;
    to_ = state.to;
    next_ = kKind.readers > 0 ? from_ + kBytesAhead : state.next;
    problem_.values_first ? sweep<kKind, true>(problem_.value_dim, problem_.key_dim)
                          : sweep<kKind, false>(problem_.key_dim, problem_.value_dim);
  }

 private:
  static constexpr int kWide = kFuses ? 8 : 4;  // vectors in the widest panel; SSE would spill 8
  static constexpr int kBlock = 64;             // rows
  static constexpr int kBytesAhead = 4096;

  // kCount vectors of a block's rows. One that is not whole has only `width` columns.
  template <int kCount, bool kIsWhole = true>
  struct Panel {
    static constexpr int kVectors = kCount;

    int first_row = 0;
    int end_row = 0;
    int column = 0;
    int width = kCount * kLanes<T>;

    LINATTN_INLINE Vec<T> get(const T* row, int i) const {
      Vec<T> x = kIsWhole ? load(row + i * kLanes<T>) : load_some<T>(row, width);
#if defined(__AVX2__) && !defined(__clang__)
      asm("" : "+v"(x));  // GCC would load it again for each use
#endif
      return x;
    }

    LINATTN_INLINE void put(T* row, int i, Vec<T> x) const {
      kIsWhole ? store(row + i * kLanes<T>, x) : store_some<T>(row, x, width);
    }

    LINATTN_INLINE Vec<T> of(const T* operand, int i) const {
      return load(operand + column + i * kLanes<T>);
    }
  };

  template <SweepKind kKind, bool kValuesFirst>
  __attribute__((noinline)) void sweep(int rows, int width) {
    // Rows of several panels come in small blocks, so that memory is still read nearly in order.
    constexpr int kSmallBlock = kValuesFirst ? 16 : 256 / kVectorBytes;
    const bool is_wide = width > kWide * kLanes<T>;
    const int block = is_wide ? kSmallBlock : kBlock;
    const int blocks = is_wide ? ceil_div(rows, kSmallBlock) : ceil_div(rows, kBlock);
    for (int b = 0; b < blocks; ++b) {
      // A pass that only writes follows one that read, whose last rows are still in the cache.
      const int first = (kKind.readers == 0 ? blocks - 1 - b : b) * block;
      const int end = lesser(first + block, rows);
      Vec<T> partial[2][kBlock];
      const auto visit = [&](auto panel) LINATTN_LAMBDA {
        if constexpr (kValuesFirst) {
          sweep_values<kKind>(panel, partial);
        } else {
          sweep_keys<kKind>(panel);
        }
      };
      int c = 0;
      const auto visit_all = [&]<int kCount>(Panel<kCount> panel) LINATTN_LAMBDA {
        for (; c + panel.width <= width; c += panel.width) visit(Panel<kCount>{first, end, c});
      };
      if constexpr (kWide > 4) visit_all(Panel<kWide>{});
      visit_all(Panel<4>{});
      visit_all(Panel<1>{});
      if (c < width) visit(Panel<1, false>{first, end, c, width - c});
      for (int n = 0; kValuesFirst && n < kKind.readers; ++n)
        sum_rows(partial[n], end - first, operands_.reads[n] + first);
    }
  }

  // Calls visit(row, from, to) for each of a panel's rows. A pass that reads and writes prefetches
  // its own later rows. One that only writes finds its rows in the cache, and prefetches the first
  // quarter of the next state, from where the processor goes on by itself. With two writes it has
  // the time to prefetch all of it.
  template <SweepKind kKind, class Panel, class Visit>
  LINATTN_INLINE void for_each_row(Panel panel, Visit visit) {
    constexpr int kBytes = Panel::kVectors * kVectorBytes;
    constexpr bool kFetchesAll = kKind.readers > 0 || kKind.writes == 2;
    constexpr int kAhead = kKind.writes == 0 ? 0 : kFetchesAll ? kBytes : kBytes / 4;
    constexpr int kLocality = kFetchesAll ? 3 : 2;
    const std::int64_t stride = problem_.final.kv.row_stride;
    const std::int64_t offset = panel.first_row * stride + panel.column * sizeof(T);
    const std::byte* from = from_ + offset;
    std::byte* to = to_ + offset;
    const std::byte* next = next_;
    for (int r = panel.first_row; r < panel.end_row; ++r) {
      each<ceil_div(kAhead, kCacheLine)>([&](int line) LINATTN_LAMBDA {
        __builtin_prefetch(next + line * kCacheLine, 0, kLocality);
      });
      visit(r, reinterpret_cast<const T*>(from), reinterpret_cast<T*>(to));
      from += stride;
      to += stride;
      next += kAhead;
    }
    next_ = next;
  }

  // One vector of the new state. Each write is the product of a row's number and a column's.
  template <SweepKind kKind>
  LINATTN_INLINE static Vec<T> updated(Vec<T> state, Vec<T> kept, Vec<T> rate,
                                       const Vec<T> (&of_row)[2], const Vec<T> (&of_column)[2]) {
    const Vec<T> added = of_row[0] * of_column[0];
    if constexpr (kKind.writes == 2)
      return decayed(state, kept, rate, added, of_row[1] * of_column[1]);
    return kKind.decays ? decayed(state, kept, rate, added) : state + added;
  }

  // Each row is a key channel, and adds to all of a read.
  template <SweepKind kKind, class Panel>
  LINATTN_INLINE void sweep_keys(Panel panel) {
    SweepOperands<T>& x = operands_;
    Vec<T> sums[Panel::kVectors][2] = {};
    Vec<T> values[Panel::kVectors][2] = {};
    each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
      each<kKind.writes>([&](int n) LINATTN_LAMBDA { values[i][n] = panel.of(x.values[n], i); });
      if (panel.first_row == 0) return;
      each<kKind.readers>([&](int n) LINATTN_LAMBDA { sums[i][n] = panel.of(x.reads[n], i); });
    });
    for_each_row<kKind>(panel, [&](int r, const T* from, T* to) LINATTN_LAMBDA {
      Vec<T> readers[2] = {};
      Vec<T> keys[2] = {};
      each<kKind.readers>([&](int n) LINATTN_LAMBDA { readers[n] = splat(x.readers[n][r]); });
      each<kKind.writes>([&](int n) LINATTN_LAMBDA { keys[n] = splat(x.keys[n][r]); });
      const Vec<T> kept = kKind.decays ? splat(x.kept[r]) : Vec<T>{};
      const Vec<T> rate = kKind.decays ? splat(x.rate[r]) : Vec<T>{};
      each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
        const Vec<T> state = panel.get(from, i);
        each<kKind.readers>([&](int n) LINATTN_LAMBDA { sums[i][n] += state * readers[n]; });
        if (kKind.writes > 0) panel.put(to, i, updated<kKind>(state, kept, rate, keys, values[i]));
      });
    });
    each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
      each<kKind.readers>([&](int n) LINATTN_LAMBDA {
        store(x.reads[n] + panel.column + i * kLanes<T>, sums[i][n]);
      });
    });
  }

  // Each row is a value channel, and gives one number of a read: the sum of its partial's lanes.
  template <SweepKind kKind, class Panel>
  LINATTN_INLINE void sweep_values(Panel panel, Vec<T> (&partial)[2][kBlock]) {
    const SweepOperands<T>& x = operands_;
    Vec<T> readers[Panel::kVectors][2] = {};
    Vec<T> keys[Panel::kVectors][2] = {};
    Vec<T> kept[Panel::kVectors] = {};
    Vec<T> rate[Panel::kVectors] = {};
    each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
      each<kKind.readers>([&](int n) LINATTN_LAMBDA { readers[i][n] = panel.of(x.readers[n], i); });
      each<kKind.writes>([&](int n) LINATTN_LAMBDA { keys[i][n] = panel.of(x.keys[n], i); });
      if (!kKind.decays) return;
      kept[i] = panel.of(x.kept, i);
      rate[i] = panel.of(x.rate, i);
    });
    for_each_row<kKind>(panel, [&](int r, const T* from, T* to) LINATTN_LAMBDA {
      Vec<T> sums[2] = {};
      Vec<T> values[2] = {};
      each<kKind.writes>([&](int n) LINATTN_LAMBDA { values[n] = splat(x.values[n][r]); });
      each<kKind.readers>([&](int n) LINATTN_LAMBDA {
        if (panel.column > 0) sums[n] = partial[n][r - panel.first_row];
      });
      each<Panel::kVectors>([&](int i) LINATTN_LAMBDA {
        const Vec<T> state = panel.get(from, i);
        each<kKind.readers>([&](int n) LINATTN_LAMBDA { sums[n] += state * readers[i][n]; });
        if (kKind.writes > 0)
          panel.put(to, i, updated<kKind>(state, kept[i], rate[i], values, keys[i]));
      });
      each<kKind.readers>([&](int n) LINATTN_LAMBDA { partial[n][r - panel.first_row] = sums[n]; });
    });
  }

  // sums[r] = the sum of rows[r]'s lanes, and then zeros to the end of that vector.
  __attribute__((noinline)) static void sum_rows(Vec<T>* rows, int count, T* sums) {
    for (int r = count; r % kLanes<T> != 0; ++r) rows[r] = Vec<T>{};
    for (int r = 0; r < count; r += kLanes<T>) store(sums + r, folded<kLanes<T>>(rows + r));
  }

  // Adds up kCount of the rows, every (kLanes / kCount)-th, until each has kLanes / kCount lanes.
  template <int kCount>
  LINATTN_INLINE static Vec<T> folded(const Vec<T>* rows) {
    if constexpr (kCount == 1) {
      return rows[0];
    } else {
      constexpr int kN = kLanes<T>;
      constexpr int kStep = kN / kCount;
      const Vec<T> a = folded<kCount / 2>(rows);
      const Vec<T> b = folded<kCount / 2>(rows + kStep);
      return shuffle<T>(a, b, [](int i) { return (i & kStep) != 0 ? kN + i : i; }) +
             shuffle<T>(a, b, [](int i) { return (i & kStep) != 0 ? kN + i - kStep : i + kStep; });
    }
  }

  const Problem& problem_;
  SweepOperands<T>& operands_;
  const std::byte* from_ = nullptr;
  std::byte* to_ = nullptr;
  const std::byte* next_ = nullptr;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
