// Collects the reads and writes of a few tokens, and runs them in as few passes as it can.
#pragma once

#include "cpu/attention/token_pass.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
struct alignas(kVectorBytes) Ones {
  constexpr Ones() {
    for (T& one : row) one = 1;
  }
  T row[kMaxDim] = {};
};
template <class T>
inline constexpr Ones<T> kOnes{};
template <class T>
alignas(kVectorBytes) inline constexpr T kZeros[kMaxDim] = {};

// A state is read at `from` and written at `to`, which may be the same, or absent.
struct SweepStates {
  StateMatrix from;
  StateMatrix to;
  StateMatrix next;  // the state that will be read after this one, if it is worth prefetching
};

// Takes up to two reads and two writes of each of kTokens tokens at a time. A state in half
// precision takes at most PassKind::kMost writes, since each pass rounds it.
template <class T, int kTokens>
class TokenSweep {
 public:
  TokenSweep(const Problem& problem, bool has_pairs) : values_first_(problem.values_first) {
    x_.shape = StateShape::of_kv(problem);
    x_.has_pairs = has_pairs;
    queue_decay(kOnes<T>.row, kZeros<T>);
  }

  // Spreads the prefetching of the next state over the passes that so many reads and writes take.
  LINATTN_INLINE void start(const SweepStates& states, int reads, int writes) {
    x_.from = states.from;
    x_.to = states.to;
    next_.begin = next_.reached = states.next ? states.next.data : states.from.data;
    next_.pace = 0;
    if (!states.next || (kTokens == 1 && !states.from.is_half())) return;
    const int passes = greater(ceil_div(reads, kMost) + ceil_div(writes, kMost), 1);
    next_.pace =
        ceil_div(kCacheLine * size_of(states.next.dtype), passes * size_of(states.from.dtype));
  }

  LINATTN_INLINE void queue_read(const T* reader, T* result) {
    readers_[reads_] = reader;
    results_[reads_++] = result;
  }

  LINATTN_INLINE void queue_write(const T* key, const T* value) {
    keys_[writes_] = key;
    values_[writes_++] = value;
  }

  // The decay acts on the state, and not on the writes.
  LINATTN_INLINE void queue_decay(const T* kept, const T* rate) {
    x_.kept = kept;
    x_.rate = rate;
  }

  // Runs what is queued. The reads see the state before the writes.
  LINATTN_INLINE void finish() {
    if (kTokens == 1 && reads_ == 1 && writes_ == 1) {
      select(0);
      decays() ? run<PassKind{.reads = 1, .writes = 1, .decays = true}>()
               : run<PassKind{.reads = 1, .writes = 1}>();
    } else {
      for (int first = 0; first < reads_; first += kMost) read_from(first);
      for (int first = 0; first < writes_; first += kMost) write_from(first);
    }
    reads_ = writes_ = 0;
    queue_decay(kOnes<T>.row, kZeros<T>);
  }

 private:
  static constexpr int kMost = PassKind::kMost;

  LINATTN_INLINE bool decays() const { return x_.kept != kOnes<T>.row; }

  // The next pass starts at this read and this write.
  LINATTN_INLINE void select(int first) {
    x_.readers = readers_ + first;
    x_.results = results_ + first;
    x_.keys = keys_ + first;
    x_.values = values_ + first;
  }

  LINATTN_INLINE void read_from(int first) {
    select(first);
    const int left = reads_ - first;
    if constexpr (kTokens > 1) {
      if (left == 3) queue_read(readers_[first], results_[first]);  // repeats one
      if (left > 2) return run<PassKind{.reads = kMost}>();
    }
    left == 2 ? run<PassKind{.reads = 2}>() : run<PassKind{.reads = 1}>();
  }

  LINATTN_INLINE void write_from(int first) {
    select(first);
    if (first > 0) {  // goes on from the first pass's result
      x_.from = x_.to;
      queue_decay(kOnes<T>.row, kZeros<T>);
    }
    const int left = writes_ - first;
    if constexpr (kTokens > 1) {
      if (left == 3) queue_write(kZeros<T>, kZeros<T>);  // adds zeros
      if (left > 2) return run<PassKind{.writes = kMost, .decays = true}>();
    }
    if (left == 2) return run<PassKind{.writes = 2, .decays = true}>();
    decays() ? run<PassKind{.writes = 1, .decays = true}>() : run<PassKind{.writes = 1}>();
  }

  template <PassKind kKind>
  LINATTN_INLINE void run() {
    with_storage<T>(x_.from.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      // To spare instances, every write in half precision takes a decay, if only one of 1.
      constexpr bool kDecays = kKind.decays || (sizeof(Stored) == 2 && kKind.writes > 0);
      constexpr PassKind kRun{kKind.reads, kKind.writes, kDecays};
      values_first_ ? TokenPass<T, Stored, kRun, true>::run(x_, next_)
                    : TokenPass<T, Stored, kRun, false>::run(x_, next_);
    });
  }

  const bool values_first_;
  int reads_ = 0;
  int writes_ = 0;
  const T* readers_[2 * kTokens] = {};
  T* results_[2 * kTokens] = {};
  const T* keys_[2 * kTokens] = {};
  const T* values_[2 * kTokens] = {};
  PassOperands<T> x_{};
  NextState next_{};
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
