// A step of four taps in one pass over its state. kernels.h says which steps it takes.
#pragma once

#include "cpu/conv/band.h"
#include "cpu/conv/interleaved.h"

namespace linattn::cpu::conv::LINATTN_ISA {

// One worker. It sums in the order of Forward, so a step has the bits of a whole call.
template <class T>
class Step {
 public:
  explicit Step(const Problem& problem) : problem_(problem) {}

  void run(int first_channel, std::int64_t sequence) {
    if (band_.width == 0 || band_.first != first_channel) load_weights(first_channel);
    band_.batch = sequence;
    const std::int64_t row = problem_.pool.row_of(sequence);
    if (row == Pool::kSkipped || problem_.mask.ignores(sequence, 0))
      return band_.clear_tokens(problem_.out, {0, 1});
    with_storage<T>(problem_.dtype, [&]<class Token>() LINATTN_LAMBDA {
      problem_.final.dtype == problem_.dtype ? advance_as<Token, Token>(row)
                                             : advance_as<Token, T>(row);
    });
  }

 private:
  static constexpr int kN = kLanes<T>;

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
  LINATTN_INLINE void advance_as(std::int64_t row) const {
    problem_.oldest ? advance<Token, Stored, kStepTaps>(problem_.oldest, row)
                    : advance<Token, Stored, kStepTaps - 1>(problem_.final, row);
  }

  // The state has kKept inputs for each channel.
  template <class Token, class Stored, int kKept>
  __attribute__((noinline)) void advance(const Taps& states, std::int64_t row) const {
    const auto* x = reinterpret_cast<const Token*>(band_.row_of(problem_.x, 0));
    auto* out = reinterpret_cast<Token*>(band_.row_of(problem_.out, 0));
    auto* state = reinterpret_cast<Stored*>(states.at(row, band_.first, 0));
    const bool silu = problem_.silu;

    // The next task is usually this band of the next sequence, which the processor cannot foresee.
    Band<T> next = band_;
    next.batch = lesser(band_.batch + 1, problem_.batch - 1);
    const std::int64_t next_row = greater<std::int64_t>(0, problem_.pool.row_of(next.batch));
    const auto* next_x = reinterpret_cast<const Token*>(next.row_of(problem_.x, 0));
    const auto* next_out = reinterpret_cast<const Token*>(next.row_of(problem_.out, 0));
    const auto* next_state = reinterpret_cast<const Stored*>(states.at(next_row, band_.first, 0));

    const auto take = [&]<int kCount>(int first) LINATTN_LAMBDA {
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
    for (; c + kGroup * kN <= width; c += kGroup * kN) take.template operator()<kGroup>(c);
    for (; c < width; c += kN) take.template operator()<1>(c);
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
  Band<T> band_;
  alignas(kVectorBytes) T weights_[kStepTaps + 1][kStepBand + kPad];  // the bias last
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
