// One token's pass over a state in the caller's memory, which it writes and reads in order.
#pragma once

#include "cpu/attention/features.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Each is padded with zeros to whole vectors.
template <class T>
struct alignas(kVectorBytes) TokenOperands {
  T query[kMaxDim];  // after phi, as is the key
  T key[kMaxDim];
  T value[kMaxDim];
  T second_key[kMaxDim];
  T second_value[kMaxDim];
  T out[kMaxDim];
  T high[kMaxDim];  // each key channel's DecayFactor
  T low[kMaxDim];

  LINATTN_INLINE DecayFactor<Vec<T>> decays_from(int channel) const {
    return {load(high + channel), load(low + channel)};
  }
};

template <class T>
class TokenSweep {
 public:
  // The state is read at `from` and written at `to`, which may be the same. Both have the strides
  // of `problem.final`.
  TokenSweep(const Problem& problem, const std::byte* from, std::byte* to, TokenOperands<T>& token)
      : problem_(problem), from_(from), to_(to), token_(token) {}

  // out = reader^T S, after S <- decay S + key value^T for each of kWrites, or before.
  template <int kWrites, bool kDecays = false, bool kReadsFirst = false>
  __attribute__((noinline)) void run(const T* reader) const {
    std::memset(token_.out, 0, round_up(problem_.value_dim, kLanes<T>) * sizeof(T));
    if (problem_.values_first) {
      for_each_group(problem_.value_dim, [&]<int kRows>(Row(&rows)[kRows], int v) LINATTN_LAMBDA {
        sweep_values<kWrites, kDecays, kReadsFirst>(rows, v, reader);
      });
    } else {
      for_each_group(problem_.key_dim, [&]<int kRows>(Row(&rows)[kRows], int k) LINATTN_LAMBDA {
        sweep_keys<kWrites, kDecays, kReadsFirst>(rows, k, reader);
      });
    }
  }

 private:
  struct Row {
    const T* from;
    T* to;
  };

  // Calls visit(rows, the first one's number) for the state's rows, a few at a time.
  template <class Visit>
  LINATTN_INLINE void for_each_group(int count, Visit visit) const {
    constexpr int kRows = 4;
    const auto row = [&](int r) LINATTN_LAMBDA {
      const std::int64_t offset = r * problem_.final.kv.row_stride;
      return Row{reinterpret_cast<const T*>(from_ + offset), reinterpret_cast<T*>(to_ + offset)};
    };
    int r = 0;
    for (; r + kRows <= count; r += kRows) {
      Row rows[kRows] = {row(r), row(r + 1), row(r + 2), row(r + 3)};
      visit(rows, r);
    }
    for (; r < count; ++r) {
      Row rows[1] = {row(r)};
      visit(rows, r);
    }
  }

  // Calls visit(column, get, put) for each vector of a row, with the load and the store for it.
  template <class Visit>
  LINATTN_INLINE static void for_each_vector(int width, Visit visit) {
    int c = 0;
    for (; c + kLanes<T> <= width; c += kLanes<T>)
      visit(c, [](const T* at) { return load(at); }, [](T* at, Vec<T> s) { store(at, s); });
    if (c == width) return;
    visit(
        c, [&](const T* at) { return load_some<T>(at, width - c); },
        [&](T* at, Vec<T> s) { store_some<T>(at, s, width - c); });
  }

  // Each row is a key channel, and adds to all of the output.
  template <int kWrites, bool kDecays, bool kReadsFirst, int kRows>
  LINATTN_INLINE void sweep_keys(Row (&rows)[kRows], int first, const T* reader) const {
    T readers[kRows];
    T keys[kRows];
    T second_keys[kRows];
    DecayFactor<T> decays[kRows] = {};
    LINATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      readers[r] = reader[first + r];
      if (kDecays) decays[r] = {token_.high[first + r], token_.low[first + r]};
      keys[r] = kWrites > 0 ? token_.key[first + r] : 0;
      second_keys[r] = kWrites > 1 ? token_.second_key[first + r] : 0;
    }
    for_each_vector(problem_.value_dim,
                    [&](int c, auto get, [[maybe_unused]] auto put) LINATTN_LAMBDA {
                      Vec<T> sum = load(token_.out + c);
                      const Vec<T> value = kWrites > 0 ? load(token_.value + c) : Vec<T>{};
                      const Vec<T> second = kWrites > 1 ? load(token_.second_value + c) : Vec<T>{};
                      LINATTN_UNROLL
                      for (int r = 0; r < kRows; ++r) {
                        Vec<T> s = get(rows[r].from + c);
                        if (kReadsFirst) sum += s * readers[r];
                        if constexpr (kWrites > 0) {
                          Vec<T> added = value * keys[r];
                          if (kWrites > 1) added += second * second_keys[r];
                          s = kDecays ? decays[r](s, added) : s + added;
                          put(rows[r].to + c, s);
                        }
                        if (!kReadsFirst) sum += s * readers[r];
                      }
                      store(token_.out + c, sum);
                    });
  }

  // Each row is a value channel, and gives one number of the output.
  template <int kWrites, bool kDecays, bool kReadsFirst, int kRows>
  LINATTN_INLINE void sweep_values(Row (&rows)[kRows], int first, const T* reader) const {
    T values[kRows];
    T second_values[kRows];
    Vec<T> sums[kRows] = {};
    LINATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      values[r] = kWrites > 0 ? token_.value[first + r] : 0;
      second_values[r] = kWrites > 1 ? token_.second_value[first + r] : 0;
    }
    for_each_vector(problem_.key_dim,
                    [&](int c, auto get, [[maybe_unused]] auto put) LINATTN_LAMBDA {
                      const Vec<T> readers = load(reader + c);
                      const Vec<T> key = kWrites > 0 ? load(token_.key + c) : Vec<T>{};
                      const Vec<T> second = kWrites > 1 ? load(token_.second_key + c) : Vec<T>{};
                      const auto decays = kDecays ? token_.decays_from(c) : DecayFactor<Vec<T>>{};
                      LINATTN_UNROLL
                      for (int r = 0; r < kRows; ++r) {
                        Vec<T> s = get(rows[r].from + c);
                        if (kReadsFirst) sums[r] += s * readers;
                        if constexpr (kWrites > 0) {
                          Vec<T> added = key * values[r];
                          if (kWrites > 1) added += second * second_values[r];
                          s = kDecays ? decays(s, added) : s + added;
                          put(rows[r].to + c, s);
                        }
                        if (!kReadsFirst) sums[r] += s * readers;
                      }
                    });
    LINATTN_UNROLL
    for (int r = 0; r < kRows; ++r) token_.out[first + r] = sum_lanes<T>(sums[r]);
  }

  const Problem& problem_;
  const std::byte* from_;
  std::byte* to_;
  TokenOperands<T>& token_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
