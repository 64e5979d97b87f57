// The forward pass of a single token, which reads its history where it lies and allocates nothing.
#pragma once

#include "cpu/tiles/exp.h"
#include "cpu/window/rows.h"

namespace linattn::cpu::window::LINATTN_ISA {

// Attends from a tile of kHeads heads, on blocks of keys in the history's order. So the result does
// not depend on how far the ring has turned. A vector of scores holds a few keys, each with a lane
// for every head.
template <class T, int kHeads>
class OneToken {
 public:
  explicit OneToken(const Problem& problem) : problem_(problem) {}

  // For `count` heads from `head` on. The last of them stands in for those that are missing.
  void attend(const History& history, int head, int count) {
    const std::int64_t token = history.tokens().begin;
    for (int h = 0; h < kHeads; ++h) {
      read(Row{problem_.query.at(history.batch(), head + lesser(h, count - 1), token),
               problem_.dtype},
           problem_.key.width, queries_[h]);
      std::memset(numerators_[h], 0, padded(problem_.value.width) * sizeof(T));
    }
    highest_ = splat(-kInfinity<T>);
    sums_ = Vec<T>{};
    dtype_ = problem_.key.state_dtype;
    for (const Range keys : {history.sinks_of(token), history.window_of(token)}) {
      const Range held{keys.begin, clamped(history.held(), keys.begin, keys.end)};
      add_held(history, head, held);
      if (held.end == keys.end) continue;
      if (size_of(dtype_) == 2 && count_ > 0) take_block();  // the new rows are of T
      dtype_ = state_dtype(problem_.dtype);
      read(history.row(problem_.key, head, held.end), problem_.key.width, new_key_);
      read(history.row(problem_.value, head, held.end), problem_.value.width, new_value_);
      add_rows(reinterpret_cast<std::byte*>(new_key_), reinterpret_cast<std::byte*>(new_value_), 1);
    }
    if (count_ > 0) take_block();
    const Vec<T> sums = over_keys(sums_, [](Vec<T> a, Vec<T> b) LINATTN_LAMBDA { return a + b; });
    for (int h = 0; h < count; ++h)
      finish_output(problem_, history.batch(), head + h, token, numerators_[h], highest_[h],
                    sums[h]);
  }

 private:
  static constexpr int kN = kLanes<T>;
  static constexpr int kKeys = kN / kHeads;  // in a vector of scores
  static constexpr int kBlockKeys = 64;
  static constexpr int kColumns = lesser(4, kRegisters / 2 / kHeads);  // vectors of a value at once
  static constexpr int kRow = kMaxWidth + kPad;  // so that the heads' rows use other cache sets

  void add_held(const History& history, int head, Range keys) {
    while (keys.size() > 0) {
      const std::int64_t row = history.state_row(keys.begin);
      const std::int64_t count = lesser(keys.size(), problem_.layout.state_rows() - row);
      add_rows(problem_.key.state.at(history.slot(), head, row),
               problem_.value.state.at(history.slot(), head, row), count);
      keys.begin += count;
    }
  }

  // Appends rows that are spaced as the state's are to the block, and takes that when it is full.
  void add_rows(const std::byte* key, const std::byte* value, std::int64_t count) {
    const std::int64_t key_stride = problem_.key.state.row_stride;
    const std::int64_t value_stride = problem_.value.state.row_stride;
    for (std::int64_t r = 0; r < count;) {
      const auto end = static_cast<int>(lesser<std::int64_t>(count_ + count - r, kBlockKeys));
      for (int j = count_; j < end; ++j, ++r) {
        keys_[j] = key + r * key_stride;
        values_[j] = value + r * value_stride;
      }
      count_ = end;
      if (count_ == kBlockKeys) take_block();
    }
  }

  void take_block() {
    with_storage<T>(dtype_, [&]<class Stored>() LINATTN_LAMBDA { take_block_of<Stored>(); });
  }

  template <class Stored>
  __attribute__((noinline)) void take_block_of() {
    const int vectors = ceil_div(count_, kKeys);
    for (int j = count_; j < vectors * kKeys; ++j) keys_[j] = keys_[0];
    Vec<T> highest = highest_;
    for (int v = 0; v < vectors; ++v) {
      const Vec<T> scores = lane_numbers<T>() < T((count_ - v * kKeys) * kHeads)
                                ? dots<Stored>(keys_ + v * kKeys) * T(problem_.scale)
                                : splat(-kInfinity<T>);
      store(weights_ + v * kN, scores);
      highest = larger(highest, scores);
    }
    const Vec<T> kept = weigh(vectors, over_keys(highest, larger));

    const int width = problem_.value.width;
    int c = 0;
    for (; c + kColumns * kN <= width; c += kColumns * kN)
      add_values<Stored, kColumns>(c, kept, kWhole);
    for (; c + kN <= width; c += kN) add_values<Stored, 1>(c, kept, kWhole);
    if (c < width) add_values<Stored, 1>(c, kept, part_of(width - c));
    count_ = 0;
  }

  // Lane j * kHeads + h is the product of keys[j] and query h.
  template <class Stored>
  LINATTN_INLINE Vec<T> dots(const std::byte* const* keys) const {
    Vec<T> sums[kN] = {};
    const auto add_columns = [&](int c, auto get) LINATTN_LAMBDA {
      each<kKeys>([&](int j) LINATTN_LAMBDA {
        const Vec<T> key = get(reinterpret_cast<const Stored*>(keys[j]) + c);
        each<kHeads>([&](int h)
                         LINATTN_LAMBDA { sums[j * kHeads + h] += key * load(queries_[h] + c); });
      });
    };
    const int width = problem_.key.width;
    int c = 0;
    for (; c + kN <= width; c += kN) add_columns(c, kWhole);
    if (c < width) add_columns(c, part_of(width - c));
    return fold(sums);
  }

  // Turns the scores into weights. Returns the factor that brings earlier sums to the new highest.
  LINATTN_INLINE Vec<T> weigh(int vectors, Vec<T> highest) {
    constexpr int kAtOnce = 4;
    const Vec<T> shift = shift_for<T>(highest);
    Vec<T> kept[1] = {highest_ - shift};
    exp_nonpositive<T>(kept);
    highest_ = highest;
    Vec<T> sums = sums_ * kept[0];
    for (int v = vectors; v % kAtOnce != 0; ++v) store(weights_ + v * kN, splat(-kInfinity<T>));
    for (T* at = weights_; at < weights_ + vectors * kN; at += kAtOnce * kN) {
      Vec<T> x[kAtOnce];
      each<kAtOnce>([&](int i) LINATTN_LAMBDA { x[i] = load(at + i * kN) - shift; });
      exp_nonpositive<T>(x);
      each<kAtOnce>([&](int i) LINATTN_LAMBDA { store(at + i * kN, x[i]); });
      sums += (x[0] + x[1]) + (x[2] + x[3]);
    }
    sums_ = sums;
    return kept[0];
  }

  // Adds the weighted values to kCount vectors of each numerator, from column c on.
  template <class Stored, int kCount, class Get>
  LINATTN_INLINE void add_values(int c, Vec<T> kept, Get get) {
    Vec<T> sums[kHeads][kCount] = {};
    for (int j = 0; j < count_; ++j) {
      each<kCount>([&](int i) LINATTN_LAMBDA {
        const Vec<T> value = get(reinterpret_cast<const Stored*>(values_[j]) + c + i * kN);
        each<kHeads>([&](int h) LINATTN_LAMBDA { sums[h][i] += value * weights_[j * kHeads + h]; });
      });
    }
    each<kHeads * kCount>([&](int n) LINATTN_LAMBDA {
      const int h = n / kCount;
      T* numerator = numerators_[h] + c + n % kCount * kN;
      store(numerator, load(numerator) * kept[h] + sums[h][n % kCount]);
    });
  }

  // Loaders of a whole vector, and of the end of a row.
  static constexpr auto kWhole = [](const auto* from) LINATTN_LAMBDA { return load(from); };
  LINATTN_INLINE static auto part_of(int count) {
    return [count](const auto* from) { return load_some<T>(from, count); };
  }

  LINATTN_INLINE static Vec<T> larger(Vec<T> a, Vec<T> b) { return a > b ? a : b; }

  // Combines the lanes of each head, and leaves the result in all of them.
  template <int kStep = kHeads, class Combine>
  LINATTN_INLINE static Vec<T> over_keys(Vec<T> x, Combine combine) {
    if constexpr (kStep == kN) {
      return x;
    } else {
      const Vec<T> other = shuffle<T>(x, x, [](int i) { return i ^ kStep; });
      return over_keys<2 * kStep>(combine(x, other), combine);
    }
  }

  // Lane i is the sum of the lanes of x[i].
  template <int kStep = kN / 2>
  LINATTN_INLINE static Vec<T> fold(Vec<T> (&x)[kN]) {
    if constexpr (kStep == 0) {
      return x[0];
    } else {
      constexpr auto kOwn = [](int i) { return (i & kStep) != 0 ? kN + i : i; };
      constexpr auto kOther = [](int i) { return decltype(kOwn){}(i) ^ kStep; };
      each<kStep>([&](int i) LINATTN_LAMBDA {
        x[i] = shuffle<T>(x[i], x[i + kStep], kOwn) + shuffle<T>(x[i], x[i + kStep], kOther);
      });
      return fold<kStep / 2>(x);
    }
  }

  const Problem& problem_;
  Vec<T> highest_ = {};
  Vec<T> sums_ = {};               // of the weights, lane by lane
  int count_ = 0;                  // keys in the block
  DType dtype_ = DType::kFloat32;  // of its rows
  const std::byte* keys_[kBlockKeys];
  const std::byte* values_[kBlockKeys];
  alignas(kVectorBytes) T weights_[kBlockKeys * kHeads];
  alignas(kVectorBytes) T queries_[kHeads][kRow];
  alignas(kVectorBytes) T numerators_[kHeads][kRow];
  alignas(kVectorBytes) T new_key_[kRow];
  alignas(kVectorBytes) T new_value_[kRow];
};

}  // namespace linattn::cpu::window::LINATTN_ISA
