// A step of four taps, in one pass over its state for each token. kernels.h says which steps it
// takes.
#pragma once

#include "cpu/conv/band.h"
#include "cpu/conv/interleaved.h"

namespace linattn::cpu::conv::LINATTN_ISA {

// One worker. It sums in the order of Forward, so a step has the bits of a whole call.
template <class T>
class Step {
 public:
  explicit Step(const Problem& problem)
      : problem_(problem),
        held_(problem.final.dtype == problem.dtype ? problem.dtype : state_dtype(problem.dtype)) {}

  void run(int first_channel, std::int64_t sequence) {
    const Range tokens = sequence_tokens(problem_.sequences, sequence);
    const PoolRows rows = problem_.pool.rows_of(sequence, tokens.size());
    if (!is_stepped(rows)) return;
    if (band_.width == 0 || band_.first != first_channel) load_weights(first_channel);
    band_.batch = batch_of(sequence);
    if (rows.is_skipped) return clear_outputs(tokens);

    // The tokens advance the row that is written, unless there is none or it would round them.
    const bool in_copy = rows.written == kNoRow || held_ != problem_.final.dtype;
    std::byte* state = in_copy ? copy_ : state_of(rows.written);
    if (in_copy || rows.read != rows.written) load_state(rows.read, state);
    const Operands next = first_operands(lesser(sequence + 1, problem_.sequences.count - 1));
    for (std::int64_t i = 0; i <= rows.tokens; ++i) {
      if (i == rows.snapshot_at) store_state(state, rows.snapshot);
      if (i < rows.tokens) take(tokens.begin + i, state, next);
    }
    if (in_copy) store_state(state, rows.written);
  }

 private:
  static constexpr int kN = kLanes<T>;

  // The band's part of a token and of a state.
  struct Operands {
    std::byte *x, *out, *state;
  };

  std::int64_t batch_of(std::int64_t sequence) const {
    return problem_.sequences.offsets ? 0 : sequence;
  }

  std::byte* state_of(std::int64_t row) const { return problem_.final.at(row, band_.first, 0); }

  // The band's part of a state, as one row of numbers.
  Channels<T> state_elements() const { return {0, band_.width * problem_.kept_inputs()}; }
  std::size_t held_bytes() const { return std::size_t(state_elements().width) * size_of(held_); }

  void load_state(std::int64_t row, std::byte* to) const {
    if (row == kNoRow) {
      std::memset(to, 0, held_bytes());
    } else if (held_ == problem_.final.dtype) {
      std::memcpy(to, state_of(row), held_bytes());
    } else {
      state_elements().read(problem_.final.dtype, state_of(row), reinterpret_cast<T*>(to));
    }
  }

  void store_state(const std::byte* from, std::int64_t row) const {
    if (row == kNoRow) return;
    if (held_ == problem_.final.dtype) {
      std::memcpy(state_of(row), from, held_bytes());
    } else {
      state_elements().write(problem_.final.dtype, reinterpret_cast<const T*>(from), state_of(row));
    }
  }

  // To prefetch. The next task is usually this band of the next sequence, which the processor
  // cannot foresee.
  Operands first_operands(std::int64_t sequence) const {
    if (problem_.sequences.length == 0) return {};
    const Range tokens = sequence_tokens(problem_.sequences, sequence);
    const std::int64_t token = lesser(tokens.begin, problem_.sequences.length - 1);
    const std::int64_t row = problem_.pool.rows_of(sequence, tokens.size()).read;
    Band<T> band = band_;
    band.batch = batch_of(sequence);
    return {band.row_of(problem_.x, token), band.row_of(problem_.out, token),
            state_of(greater<std::int64_t>(0, row))};
  }

  void clear_outputs(Range tokens) const {
    if (problem_.pool.needs_outputs()) band_.clear_tokens(problem_.out, tokens);
  }

  void take(std::int64_t token, std::byte* state, const Operands& next) const {
    if (problem_.mask.ignores(band_.batch, token)) return clear_outputs({token, token + 1});
    const Operands own{band_.row_of(problem_.x, token), band_.row_of(problem_.out, token), state};
    with_storage<T>(problem_.dtype, [&]<class Token>() LINATTN_LAMBDA {
      held_ == problem_.dtype ? advance_as<Token, Token>(own, next)
                              : advance_as<Token, T>(own, next);
    });
  }

  void load_weights(int first_channel) {
    band_ = {{first_channel, lesser(kStepBand, problem_.channels - first_channel)}, problem_.dtype};
    with_storage<T>(problem_.weight.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      auto* from = reinterpret_cast<Stored*>(problem_.weight.at(0, first_channel, 0));
      for (int c = 0, width = band_.width; c < width; c += kN) {
        const Interleaved<T, Stored, kStepTaps> taps(from + c * kStepTaps);
        store(weights_[0] + c, taps.template plane<0>());
        store(weights_[1] + c, taps.template plane<1>());
        store(weights_[2] + c, taps.template plane<2>());
        store(weights_[3] + c, taps.template plane<3>());
      }
    });
    band_.load_tap(problem_.bias, 0, 0, weights_[kStepTaps]);
  }

  template <class Token, class Stored>
  LINATTN_INLINE void advance_as(const Operands& own, const Operands& next) const {
    problem_.keeps_oldest ? advance<Token, Stored, kStepTaps>(own, next)
                          : advance<Token, Stored, kStepTaps - 1>(own, next);
  }

  // The state has kKept inputs for each channel.
  template <class Token, class Stored, int kKept>
  __attribute__((noinline)) void advance(const Operands& own, const Operands& next) const {
    const auto* x = reinterpret_cast<const Token*>(own.x);
    auto* out = reinterpret_cast<Token*>(own.out);
    auto* state = reinterpret_cast<Stored*>(own.state);
    const auto* next_x = reinterpret_cast<const Token*>(next.x);
    const auto* next_out = reinterpret_cast<const Token*>(next.out);
    const auto* next_state = reinterpret_cast<const Stored*>(next.state);
    const bool silu = problem_.silu && problem_.pool.needs_outputs();

    const auto take_vectors = [&]<int kCount>(int first) LINATTN_LAMBDA {
      prefetch<kCount * kN>(next_x + first);
      prefetch<kCount * kN>(next_out + first);
      prefetch<kCount * kN * kKept>(next_state + first * kKept);
      Vec<T> y[kCount];
      each<kCount>([&](int i) LINATTN_LAMBDA {
        const int c = first + i * kN;
        y[i] = weigh_and_shift<kKept>(c, x + c, state + c * kKept);
      });
      if (silu) apply_silu<T>(y);
      each<kCount>([&](int i) LINATTN_LAMBDA { store(out + first + i * kN, y[i]); });
    };
    const int width = band_.width;
    int c = 0;
    for (; c + kGroup * kN <= width; c += kGroup * kN) take_vectors.template operator()<kGroup>(c);
    for (; c < width; c += kN) take_vectors.template operator()<1>(c);
  }

  // Returns p for one vector of channels, from channel c of the band on, and updates their state.
  template <int kKept, class Token, class Stored>
  LINATTN_INLINE Vec<T> weigh_and_shift(int c, const Token* x, Stored* state) const {
    const Interleaved<T, Stored, kKept> inputs(state);
    const Vec<T> newest = load(x);
    Vec<T> p = load(weights_[kStepTaps] + c);
    p += load(weights_[0] + c) * inputs.template plane<kKept - 3>();
    p += load(weights_[1] + c) * inputs.template plane<kKept - 2>();
    p += load(weights_[2] + c) * inputs.template plane<kKept - 1>();
    p += load(weights_[3] + c) * newest;
    if constexpr (std::is_same_v<Token, Stored>) {
      inputs.shift_in(x);
    } else {
      T widened[kN];
      store(widened, newest);
      inputs.shift_in(widened);
    }
    return p;
  }

  template <int kCount, class Element>
  LINATTN_INLINE static void prefetch(const Element* from) {
    constexpr int kPerLine = kCacheLine / sizeof(Element);
    each<ceil_div(kCount, kPerLine)>(
        [&](int line) LINATTN_LAMBDA { __builtin_prefetch(from + line * kPerLine, 0, 2); });
  }

  const Problem& problem_;
  const DType held_;  // of the state that the tokens advance, which holds them exactly
  Band<T> band_;
  alignas(kVectorBytes) T weights_[kStepTaps + 1][kStepBand + kPad];  // the bias last
  alignas(kVectorBytes) std::byte copy_[sizeof(T) * kStepTaps * kStepBand];
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
