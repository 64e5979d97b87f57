// Collects the reads and writes of a few tokens, and runs them in as few passes as it can.
#pragma once

#include "cpu/attention/token_pass.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A state is read at `from` and written at `to`, which may be the same, or null.
struct SweepStates {
  const StateMatrix* from;
  const StateMatrix* to;
  const std::byte* next;  // the caller's state that is read next, if it is worth prefetching
};

// Takes up to two reads and two writes of each of kTokens tokens at a time. A state in half
// precision takes at most PassKind::kMost writes, since each pass rounds it.
template <class T, int kTokens>
class TokenSweep {
 public:
  TokenSweep(const Problem& problem, bool has_pairs) : values_first_(problem.values_first) {
    x_.shape = StateShape::of_kv(problem);
    x_.has_pairs = has_pairs;
    queue_decay(TokenDecay<T>::none());
  }

  LINATTN_INLINE void start(const SweepStates& states) {
    x_.from = states.from;
    x_.to = states.to;
    x_.next = states.next != nullptr ? states.next : states.from->data;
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
  LINATTN_INLINE void queue_decay(const TokenDecay<T>& decay) {
    x_.decay = {decay.kept, decay.rate, decay.mask};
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
    queue_decay(TokenDecay<T>::none());
  }

 private:
  static constexpr int kMost = PassKind::kMost;

  LINATTN_INLINE bool decays() const { return !x_.decay.is_none(); }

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
      queue_decay(TokenDecay<T>::none());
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
    with_storage<T>(x_.from->dtype, [&]<class Stored>() LINATTN_LAMBDA {
      // To spare instances, every write in half precision takes a decay, if only one of 1.
      constexpr bool kDecays = kKind.decays || (sizeof(Stored) == 2 && kKind.writes > 0);
      constexpr PassKind kRun{kKind.reads, kKind.writes, kDecays};
      values_first_ ? TokenPass<T, Stored, kRun, true>::run(x_)
                    : TokenPass<T, Stored, kRun, false>::run(x_);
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
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
