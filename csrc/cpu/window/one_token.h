// The forward pass of a single token, which reads its history where it lies and allocates nothing.
#pragma once

#include "cpu/tiles/exp.h"
#include "cpu/window/rows.h"
#include "window/advance.h"

namespace linattn::cpu::window::LINATTN_ISA {

template <class T>
class OneToken {
 public:
  explicit OneToken(const Problem& problem) : problem_(problem) {}

  // `index` counts the key heads of all sequences.
  void run(std::int64_t index, bool advances) {
    const int sharing = problem_.key.tokens.sharing;
    const History history(problem_.layout, index * sharing / problem_.heads);
    const int first = static_cast<int>(index * sharing % problem_.heads);
    for (int head = first; head < first + sharing; ++head) attend(history, head);
    if (!advances) return;
    advance(history, problem_.key, first);
    for (int head = first; head < first + sharing; head += problem_.group())
      advance(history, problem_.value, head);
  }

 private:
  // Up to kLanes rows of T, evenly spaced. The last one stands in for those that are missing.
  struct Group {
    const std::byte* first;
    std::int64_t stride;
    int count;

    LINATTN_INLINE const T* operator[](int r) const {
      return reinterpret_cast<const T*>(first + lesser(r, count - 1) * stride);
    }
  };

  void attend(const History& history, int head) {
    read(Row{problem_.query.at(history.batch(), head), problem_.dtype}, problem_.key.width, query_);
    std::memset(numerator_, 0, padded(problem_.value.width) * sizeof(T));
    highest_ = -kInfinity<T>;
    sums_ = Vec<T>{};
    for (const Range keys : {history.sinks_of(0), history.window_of(0)}) {
      const Range held{keys.begin, clamped(history.held(), keys.begin, keys.end)};
      for (std::int64_t key = held.begin; key < held.end; key += kLanes<T>) {
        const auto count = static_cast<int>(lesser<std::int64_t>(held.end - key, kLanes<T>));
        const auto group_in = [&](const HistoryRows& rows) LINATTN_LAMBDA {
          return Group{history.row(rows, head, key).data, rows.state.row_stride, count};
        };
        add_group(group_in(problem_.key), group_in(problem_.value));
      }
      if (held.end == keys.end) continue;
      read(history.row(problem_.key, head, held.end), problem_.key.width, key_);
      read(history.row(problem_.value, head, held.end), problem_.value.width, value_);
      add_group({reinterpret_cast<std::byte*>(key_), 0, 1},
                {reinterpret_cast<std::byte*>(value_), 0, 1});
    }
    finish_output(problem_, history.batch(), head, 0, numerator_, highest_, sum_lanes<T>(sums_));
  }

  // Calls visit(column, get) for each vector of a row, where get(row) loads it.
  template <class Visit>
  LINATTN_INLINE static void for_each_vector(int width, Visit visit) {
    int c = 0;
    for (; c + kLanes<T> <= width; c += kLanes<T>)
      visit(c, [c](const T* row) LINATTN_LAMBDA { return load(row + c); });
    if (c < width) visit(c, [=](const T* row) { return load_some<T>(row + c, width - c); });
  }

  __attribute__((noinline)) void add_group(Group keys, Group values) {
    Vec<T> dots[kLanes<T>] = {};
    for_each_vector(problem_.key.width, [&](int c, auto get) LINATTN_LAMBDA {
      each<kLanes<T>>([&](int r) LINATTN_LAMBDA { dots[r] += get(keys[r]) * load(query_ + c); });
    });
    transpose<T>(dots);
    each<kLanes<T> - 1>([&](int r) LINATTN_LAMBDA { dots[0] += dots[r + 1]; });
    const Vec<T> scores =
        lane_numbers<T>() < T(keys.count) ? dots[0] * T(problem_.scale) : splat(-kInfinity<T>);

    const T before = highest_;
    highest_ = greater(before, max_lanes<T>(scores));
    Vec<T> factors[2] = {scores - shift_for<T>(highest_), splat(before - shift_for<T>(highest_))};
    exp_nonpositive<T>(factors);
    const Vec<T> kept = factors[1];
    sums_ = sums_ * kept + factors[0];

    T weights[kLanes<T>];
    store(weights, factors[0]);
    for_each_vector(problem_.value.width, [&](int c, auto get) LINATTN_LAMBDA {
      Vec<T> chains[2] = {load(numerator_ + c) * kept, {}};
      each<kLanes<T>>([&](int r) LINATTN_LAMBDA { chains[r % 2] += get(values[r]) * weights[r]; });
      store(numerator_ + c, chains[0] + chains[1]);
    });
  }

  void advance(const History& history, const HistoryRows& rows, int head) {
    const Advance advance(problem_.layout, history);
    if (advance.row == History::kNone) return;
    const auto at = [&](std::int64_t row) { return rows.state.at(history.slot(), head, row); };
    const std::int64_t bytes = rows.width * sizeof(T);
    const std::int64_t run = rows.state.row_stride == bytes ? advance.moved.size() : 1;
    for (std::int64_t row = advance.moved.begin; row < advance.moved.end; row += run)
      std::memmove(at(row - 1), at(row), run * bytes);
    read(history.row(rows, head, history.held()), rows.width, key_);
    std::memcpy(at(advance.row), key_, bytes);
  }

  const Problem& problem_;
  T highest_ = 0;
  Vec<T> sums_ = {};  // of the weights, lane by lane
  alignas(kVectorBytes) T query_[kMaxWidth];
  alignas(kVectorBytes) T key_[kMaxWidth];
  alignas(kVectorBytes) T value_[kMaxWidth];
  alignas(kVectorBytes) T numerator_[kMaxWidth];
};

}  // namespace linattn::cpu::window::LINATTN_ISA
