// The windows that conv/walk.h slides along the tokens. conv/problem.h has their equations.
#pragma once

#include "cpu/conv/band.h"

namespace linattn::cpu::conv::LINATTN_ISA {

// What both passes hold: a band's weights and its last inputs.
template <class T>
class Window {
 public:
  static constexpr int kLongestRun = 1 << 20;

  Window(const Problem& problem, int tokens_at_once)
      : problem_(problem),
        taps_(problem.taps),
        weights_(taps_ + 1, kBand),
        inputs_(taps_ - 1 + tokens_at_once) {}

  void move_to(std::int64_t batch, int first_channel) {
    const bool has_weights = band_.width != 0 && band_.first == first_channel;
    band_ = {
        {first_channel, lesser(kBand, problem_.channels - first_channel)}, problem_.dtype, batch};
    if (has_weights) return;
    for (int j = 0; j < taps_; ++j) band_.load_tap(problem_.weight, 0, j, weights_[j]);
    band_.load_tap(problem_.bias, 0, 0, weights_[taps_]);
  }

  void start(std::int64_t row) {
    for (int j = 0; j < problem_.kept_inputs(); ++j)
      band_.load_tap(problem_.initial, row, j, kept_input(j));
  }

  void clear(Range tokens) const { band_.clear_tokens(problem_.token_result(), tokens); }

 protected:
  static constexpr int kAhead = 4;  // tokens

  // Plane j of a state. The ring's last row is the input that has just left the window.
  T* kept_input(int j) const {
    return inputs_[j < problem_.unread_inputs() ? taps_ - 1 : j - problem_.unread_inputs()];
  }

  // p, before the activation. p[i] is of new token i * kTokens, from channel c + i * kChannels on.
  template <int kTokens, int kChannels, int kCount>
  LINATTN_INLINE void weigh(int c, Vec<T> (&p)[kCount]) const {
    each<kCount>([&](int i) LINATTN_LAMBDA { p[i] = load(weights_[taps_] + c + i * kChannels); });
    for (int j = 0; j < taps_; ++j) {
      each<kCount>([&](int i) LINATTN_LAMBDA {
        const int at = c + i * kChannels;
        p[i] += load(weights_[j] + at) * load(inputs_[j + i * kTokens] + at);
      });
    }
  }

  // A band's rows are too short and too far apart for the processor to foresee.
  struct Ahead {
    const std::byte* row;
    std::int64_t row_stride;
    int element_bytes;

    LINATTN_INLINE void prefetch(int token, int c) const {
      __builtin_prefetch(row + token * row_stride + c * element_bytes, 0, 2);
    }
  };

  LINATTN_INLINE Ahead ahead_of(const Rows& rows, std::int64_t token, int count) const {
    return {band_.row_of(rows, lesser(token + kAhead, problem_.sequences.length - count)),
            rows.row_stride, size_of(problem_.dtype)};
  }

  const Problem& problem_;
  const int taps_;
  Band<T> band_;
  Matrix<T> weights_;  // the bias last
  Ring<T> inputs_;
};

// Takes one token at a time: a group is neighbouring channels.
template <class T>
class Forward : public Window<T> {
 public:
  explicit Forward(const Problem& problem) : Window<T>(problem, 1) {}

  int lead() const { return problem_.kept_inputs(); }

  void advance(Range run, bool stores) {
    for (std::int64_t token = run.begin; token < run.end; ++token) {
      band_.load_token(problem_.x, token, inputs_[taps_ - 1]);
      if (stores) store_output(token);
      inputs_.turn();
    }
  }

  void restart_sums() {}

  void finish(std::int64_t row) const {
    for (int j = 0; j < problem_.kept_inputs(); ++j)
      band_.store_plane(this->kept_input(j), problem_.final, row, j);
  }

 private:
  using Base = Window<T>;
  using Base::problem_, Base::taps_, Base::band_, Base::inputs_;

  LINATTN_INLINE void store_output(std::int64_t token) {
    const auto x = this->ahead_of(problem_.x, token, 1);
    const auto out = this->ahead_of(problem_.out, token, 1);
    for (int c = 0; c < band_.width; c += kGroup * kLanes<T>) {
      for (int line = 0; line < kGroup * kLanes<T>; line += kCacheLine / int{sizeof(T)}) {
        x.prefetch(0, c + line);
        out.prefetch(0, c + line);
      }
      Vec<T> y[kGroup];
      this->template weigh<0, kLanes<T>>(c, y);
      if (problem_.silu) apply_silu<T>(y);
      each<kGroup>([&](int i) LINATTN_LAMBDA { store(row_ + c + i * kLanes<T>, y[i]); });
    }
    band_.store_token(row_, problem_.out, token);
  }

  alignas(kVectorBytes) T row_[kBand] = {};  // y
};

// A group is neighbouring tokens, which share each load of a weight and each update of a sum.
template <class T>
class Backward : public Window<T> {
 public:
  explicit Backward(const Problem& problem)
      : Window<T>(problem, kGroup),
        input_grads_(problem.taps - 1 + kGroup),
        weight_grads_(problem.taps + 1, kBand) {}

  // The input that leaves first has met W - 1 earlier tokens, and each of those needs its window.
  int lead() const { return 2 * (taps_ - 1); }

  void start(std::int64_t row) {
    Base::start(row);
    state_row_ = row;
    for (int j = 0; j < taps_; ++j) {
      std::memset(input_grads_[j], 0, sizeof rows_[0]);
      places_[j] = j - (taps_ - 1);
    }
  }

  void advance(Range run, bool stores) {
    std::int64_t token = run.begin;
    for (; token + kGroup <= run.end; token += kGroup) take<kGroup>(token, stores);
    for (; token < run.end; ++token) take<1>(token, stores);
  }

  void restart_sums() { weight_grads_.clear(); }

  void finish(std::int64_t row) {
    for (int j = 0; j + 1 < taps_; ++j) {
      band_.load_tap(problem_.grad.final, row, j, rows_[0]);
      T* grad = input_grads_[j];
      for (int c = 0; c < band_.width; c += kLanes<T>)
        store(grad + c, load(grad + c) + load(rows_[0] + c));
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
  using Base::problem_, Base::taps_, Base::band_, Base::weights_, Base::inputs_;

  template <int kCount>
  LINATTN_INLINE void take(std::int64_t first, bool stores) {
    for (int i = 0; i < kCount; ++i) {
      band_.load_token(problem_.x, first + i, inputs_[taps_ - 1 + i]);
      band_.load_token(problem_.grad.out, first + i, rows_[i]);
    }
    add_gradients<kCount>(first);
    for (int i = 0; i < kCount; ++i) {
      places_[taps_ - 1] = first + i;
      if (stores) store_input_grad(0);
      inputs_.turn();
      input_grads_.turn();
      for (int j = 0; j + 1 < taps_; ++j) places_[j] = places_[j + 1];
    }
  }

  template <int kCount>
  LINATTN_INLINE void add_gradients(std::int64_t first) {
    const auto x = this->ahead_of(problem_.x, first, kCount);
    const auto grad_out = this->ahead_of(problem_.grad.out, first, kCount);
    const auto grad_x = this->ahead_of(problem_.grad.x, first, kCount);
    for (int c = 0; c < band_.width; c += kLanes<T>) {
      each<kCount>([&](int i) LINATTN_LAMBDA {
        x.prefetch(i, c);
        grad_out.prefetch(i, c);
        grad_x.prefetch(i, c);
      });
      Vec<T> dp[kCount];
      differentiate_activation(c, dp);
      add_input_grads(c, dp);
      add_weight_grads(c, dp);
    }
  }

  template <int kCount>
  LINATTN_INLINE void differentiate_activation(int c, Vec<T> (&dp)[kCount]) const {
    if (!problem_.silu)
      return each<kCount>([&](int i) LINATTN_LAMBDA { dp[i] = load(rows_[i] + c); });
    Vec<T> p[kCount];
    Vec<T> gate[kCount];
    this->template weigh<1, 0>(c, p);
    sigmoid<T>(p, gate);
    each<kCount>([&](int i)
                     LINATTN_LAMBDA { dp[i] = load(rows_[i] + c) * silu_slope(p[i], gate[i]); });
  }

  // At tap j, sums[i] belongs to input i + j. Going down the taps, each input gets its terms in the
  // order of the tokens, so the result does not depend on where groups begin.
  template <int kCount>
  LINATTN_INLINE void add_input_grads(int c, const Vec<T> (&dp)[kCount]) {
    Vec<T> sums[kCount] = {};
    for (int j = taps_ - 1;; --j) {
      const Vec<T> weight = load(weights_[j] + c);
      each<kCount>([&](int i) LINATTN_LAMBDA { sums[i] += dp[i] * weight; });
      if (j == 0) break;
      store(input_grads_[j + kCount - 1] + c, sums[kCount - 1]);
      each<kCount - 1>([&](int i) LINATTN_LAMBDA { sums[kCount - 1 - i] = sums[kCount - 2 - i]; });
      sums[0] = load(input_grads_[j - 1] + c);
    }
    each<kCount>([&](int i) LINATTN_LAMBDA { store(input_grads_[i] + c, sums[i]); });
  }

  template <int kCount>
  LINATTN_INLINE void add_weight_grads(int c, const Vec<T> (&dp)[kCount]) {
    for (int j = 0; j < taps_; ++j) {
      Vec<T> sum = load(weight_grads_[j] + c);
      each<kCount>([&](int i) LINATTN_LAMBDA { sum += dp[i] * load(inputs_[i + j] + c); });
      store(weight_grads_[j] + c, sum);
    }
    Vec<T> sum = load(weight_grads_[taps_] + c);
    each<kCount>([&](int i) LINATTN_LAMBDA { sum += dp[i]; });
    store(weight_grads_[taps_] + c, sum);
  }

  void store_input_grad(int j) const {
    const Place place = places_[j];
    if (place >= 0) return band_.store_token(input_grads_[j], problem_.grad.x, place);
    band_.store_plane(input_grads_[j], problem_.grad.initial, state_row_,
                      static_cast<int>(place) + taps_ - 1);
  }

  alignas(kVectorBytes) T rows_[kGroup][kBand] = {};  // dy
  Ring<T> input_grads_;
  Matrix<T> weight_grads_;  // the bias's last
  Place places_[kMaxTaps] = {};
  std::int64_t state_row_ = 0;
};

}  // namespace linattn::cpu::conv::LINATTN_ISA
