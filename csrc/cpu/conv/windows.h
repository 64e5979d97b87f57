// The windows that conv/walk.h slides along the tokens. conv/problem.h has their equations.
#pragma once

#include "cpu/conv/band.h"
#include "cpu/tiles/exp.h"

namespace linattn::cpu::conv::LINATTN_ISA {

// Vectors that advance in step, since one alone would wait for each result of exp.
inline constexpr int kGroup = 4;

template <class Step>
LINATTN_INLINE void for_group(Step step) {
  LINATTN_UNROLL
  for (int i = 0; i < kGroup; ++i) step(i);
}

// to = 1 / (1 + exp(-x)), without an exp that could overflow.
template <class T>
LINATTN_INLINE void sigmoid(const Vec<T> (&x)[kGroup], Vec<T> (&to)[kGroup]) {
  const auto sign = bit_cast<Vec<Bits<T>>>(splat(T(-0.0)));
  for_group([&](int i)
                LINATTN_LAMBDA { to[i] = bit_cast<Vec<T>>(bit_cast<Vec<Bits<T>>>(x[i]) | sign); });
  exp_nonpositive<T>(to);
  for_group([&](int i) LINATTN_LAMBDA { to[i] = (x[i] < 0 ? to[i] : splat(T(1))) / (1 + to[i]); });
}

// What both passes hold: a band's weights and its last W inputs.
template <class T>
class Window {
 public:
  static constexpr int kLongestRun = 1 << 20;

  explicit Window(const Problem& problem)
      : problem_(problem), taps_(problem.taps), weights_(taps_ + 1, kBand), inputs_(taps_) {}

  void move_to(std::int64_t batch, int first_channel) {
    const bool has_weights = band_.width != 0 && band_.first == first_channel;
    band_ = {problem_.dtype, batch, first_channel,
             lesser(kBand, problem_.channels - first_channel)};
    if (has_weights) return;
    for (int j = 0; j < taps_; ++j) band_.load_tap(problem_.weight, 0, j, weights_[j]);
    band_.load_tap(problem_.bias, 0, 0, weights_[taps_]);
  }

  void start(std::int64_t row) {
    for (int j = 0; j + 1 < taps_; ++j) band_.load_tap(problem_.initial, row, j, inputs_[j]);
  }

  void clear(Range tokens) const { band_.clear_tokens(problem_.token_result(), tokens); }

 protected:
  static constexpr int kStep = kGroup * kLanes<T>;  // channels
  static constexpr int kAhead = 4;                  // tokens

  // p, before the activation, for the group of channels from c on.
  LINATTN_INLINE void weigh(int c, Vec<T> (&p)[kGroup]) const {
    for_group([&](int i) LINATTN_LAMBDA { p[i] = load(weights_[taps_] + c + i * kLanes<T>); });
    for (int j = 0; j < taps_; ++j) {
      const T* weight = weights_[j] + c;
      const T* input = inputs_[j] + c;
      for_group([&](int i) LINATTN_LAMBDA {
        p[i] += load(weight + i * kLanes<T>) * load(input + i * kLanes<T>);
      });
    }
  }

  // A band's rows are too short and too far apart for the processor to foresee.
  struct Ahead {
    const std::byte* row;
    int element_bytes;

    LINATTN_INLINE void prefetch(int c) const {
      for (int b = 0; b < kStep * int{sizeof(T)}; b += kCacheLine)
        __builtin_prefetch(row + c * element_bytes + b, 0, 2);
    }
  };

  LINATTN_INLINE Ahead ahead_of(const Rows& rows, std::int64_t token) const {
    return {band_.row_of(rows, lesser(token + kAhead, problem_.sequences.length - 1)),
            size_of(problem_.dtype)};
  }

  const Problem& problem_;
  const int taps_;
  Band<T> band_;
  Matrix<T> weights_;  // the bias last
  Ring<T> inputs_;
  alignas(kVectorBytes) T row_[kBand] = {};  // one token's y or dy
};

template <class T>
class Forward : public Window<T> {
 public:
  using Window<T>::Window;

  int lead() const { return taps_ - 1; }

  void advance(Range run, bool stores) {
    for (std::int64_t token = run.begin; token < run.end; ++token) {
      band_.load_token(problem_.x, token, inputs_[taps_ - 1]);
      if (stores) store_output(token);
      inputs_.turn();
    }
  }

  void restart_sums() {}

  void finish(std::int64_t row) const {
    for (int j = 0; j + 1 < taps_; ++j) band_.store_tap(inputs_[j], problem_.final, row, j);
  }

 private:
  using Base = Window<T>;
  using Base::problem_, Base::taps_, Base::band_, Base::inputs_, Base::row_;

  LINATTN_INLINE void store_output(std::int64_t token) {
    const auto x = this->ahead_of(problem_.x, token);
    const auto out = this->ahead_of(problem_.out, token);
    for (int c = 0; c < band_.width; c += Base::kStep) {
      x.prefetch(c);
      out.prefetch(c);
      Vec<T> y[kGroup];
      this->weigh(c, y);
      if (problem_.silu) {
        Vec<T> gate[kGroup];
        sigmoid<T>(y, gate);
        for_group([&](int i) LINATTN_LAMBDA { y[i] *= gate[i]; });
      }
      for_group([&](int i) LINATTN_LAMBDA { store(row_ + c + i * kLanes<T>, y[i]); });
    }
    band_.store_token(row_, problem_.out, token);
  }
};

template <class T>
class Backward : public Window<T> {
 public:
  explicit Backward(const Problem& problem)
      : Window<T>(problem), input_grads_(problem.taps), weight_grads_(problem.taps + 1, kBand) {}

  // The input that leaves first has met W - 1 earlier tokens, and each of those needs its window.
  int lead() const { return 2 * (taps_ - 1); }

  void start(std::int64_t row) {
    Base::start(row);
    state_row_ = row;
    for (int j = 0; j < taps_; ++j) {
      std::memset(input_grads_[j], 0, sizeof row_);
      places_[j] = j - (taps_ - 1);
    }
  }

  void advance(Range run, bool stores) {
    for (std::int64_t token = run.begin; token < run.end; ++token) {
      band_.load_token(problem_.x, token, inputs_[taps_ - 1]);
      band_.load_token(problem_.grad.out, token, row_);
      places_[taps_ - 1] = token;
      add_gradients(token);
      if (stores) store_input_grad(0);
      inputs_.turn();
      input_grads_.turn();
      for (int j = 0; j + 1 < taps_; ++j) places_[j] = places_[j + 1];
    }
  }

  void restart_sums() { weight_grads_.clear(); }

  void finish(std::int64_t row) {
    for (int j = 0; j + 1 < taps_; ++j) {
      band_.load_tap(problem_.grad.final, row, j, row_);
      T* grad = input_grads_[j];
      for (int c = 0; c < band_.width; c += kLanes<T>)
        store(grad + c, load(grad + c) + load(row_ + c));
      store_input_grad(j);
    }
  }

  void store_share(std::int64_t walk) {
    for (int j = 0; j <= taps_; ++j) {
      std::memcpy(problem_.grad.shares.template at<T>(walk, 0, j) + band_.first, weight_grads_[j],
                  band_.width * sizeof(T));
    }
    restart_sums();
  }

 private:
  using Base = Window<T>;
  using Base::problem_, Base::taps_, Base::band_, Base::weights_, Base::inputs_, Base::row_;

  LINATTN_INLINE void add_gradients(std::int64_t token) {
    const auto x = this->ahead_of(problem_.x, token);
    const auto grad_out = this->ahead_of(problem_.grad.out, token);
    const auto grad_x = this->ahead_of(problem_.grad.x, token);
    for (int c = 0; c < band_.width; c += Base::kStep) {
      x.prefetch(c);
      grad_out.prefetch(c);
      grad_x.prefetch(c);
      Vec<T> dp[kGroup];
      differentiate_activation(c, dp);
      // to = (to or 0) + dp * factor
      const auto add = [&](T* to, bool keeps, const T* factor) LINATTN_LAMBDA {
        for_group([&](int i) LINATTN_LAMBDA {
          const int at = c + i * kLanes<T>;
          const Vec<T> term = factor == nullptr ? dp[i] : dp[i] * load(factor + at);
          store(to + at, keeps ? load(to + at) + term : term);
        });
      };
      for (int j = 0; j + 1 < taps_; ++j) add(input_grads_[j], true, weights_[j]);
      add(input_grads_[taps_ - 1], false, weights_[taps_ - 1]);
      for (int j = 0; j < taps_; ++j) add(weight_grads_[j], true, inputs_[j]);
      add(weight_grads_[taps_], true, nullptr);
    }
  }

  LINATTN_INLINE void differentiate_activation(int c, Vec<T> (&dp)[kGroup]) const {
    if (!problem_.silu)
      return for_group([&](int i) LINATTN_LAMBDA { dp[i] = load(row_ + c + i * kLanes<T>); });
    Vec<T> p[kGroup];
    Vec<T> gate[kGroup];
    this->weigh(c, p);
    sigmoid<T>(p, gate);
    for_group([&](int i) LINATTN_LAMBDA {
      dp[i] = load(row_ + c + i * kLanes<T>) * silu_slope(p[i], gate[i]);
    });
  }

  void store_input_grad(int j) const {
    const Place place = places_[j];
    if (place >= 0) return band_.store_token(input_grads_[j], problem_.grad.x, place);
    band_.store_tap(input_grads_[j], problem_.grad.initial, state_row_,
                    static_cast<int>(place) + taps_ - 1);
  }

  Ring<T> input_grads_;
  Matrix<T> weight_grads_;  // the bias's last
  Place places_[kMaxTaps] = {};
  std::int64_t state_row_ = 0;
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
