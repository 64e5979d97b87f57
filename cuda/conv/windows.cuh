// The windows that conv/walk.h slides along the tokens, in one thread's registers.
// conv/problem.h has their equations.
//
// Registers cannot be indexed, so a window always has kTaps places, of which the last W are used.
#pragma once

#include "cuda/conv/channels.cuh"

namespace linattn::cuda::conv {

// What both passes hold: the weights and the last inputs.
template <class Shape>
class Window {
 public:
  LINATTN_DEVICE Window(const Problem& problem, Channels<Shape> channels)
      : problem_(problem), channels_(channels) {
    unrolled<kTaps>([&](int j) { channels_.load_tap(problem.weight, 0, tap_of(j), weights_[j]); });
    channels_.load_tap(problem.bias, 0, 0, bias_);
  }

  LINATTN_DEVICE void start(std::int64_t row) {
    unrolled<kTaps - 1>(
        [&](int j) { channels_.load_tap(problem_.initial, row, plane_of(j), inputs_[j]); });
  }

 protected:
  using T = typename Shape::T;
  using Stored = typename Shape::Stored;
  static constexpr int kTaps = Shape::kTaps;
  static constexpr int kChannels = Shape::kChannels;

  // Negative for a place that is not used.
  LINATTN_DEVICE int tap_of(int place) const { return place - (kTaps - problem_.taps); }

  // The plane of a state that has this place's input, or a negative number.
  LINATTN_DEVICE int plane_of(int place) const { return tap_of(place) + problem_.unread_inputs(); }

  // Whether a run is the usual one: as long as can be, with all taps and SiLU, and stored. Such a
  // run has code without branches, in which the window slides by renaming registers.
  LINATTN_DEVICE bool is_usual(Range run, int longest, bool stores) const {
    return kChannels > 1 && run.size() == longest && stores && problem_.taps == kTaps &&
           problem_.silu;
  }

  // step(place, channel). A weight of zero would not do for the others, whose inputs may be NaN.
  template <bool kUsual = false, class Step>
  LINATTN_DEVICE void for_each_tap(Step step) const {
    unrolled<kTaps>([&](int j) {
      if (kUsual || j == kTaps - 1 || tap_of(j) >= 0)
        unrolled<kChannels>([&](int c) { step(j, c); });
    });
  }

  LINATTN_DEVICE void take(const Stored& x) {
    unrolled<kChannels>([&](int c) { inputs_[kTaps - 1][c] = x[c]; });
  }

  // p, before the activation.
  template <bool kUsual>
  LINATTN_DEVICE void weigh(T (&p)[kChannels]) const {
    unrolled<kChannels>([&](int c) { p[c] = bias_[c]; });
    for_each_tap<kUsual>([&](int j, int c) { p[c] += weights_[j][c] * inputs_[j][c]; });
  }

  LINATTN_DEVICE static void shift(T (&rows)[kTaps][kChannels]) {
    unrolled<kTaps - 1>(
        [&](int j) { unrolled<kChannels>([&](int c) { rows[j][c] = rows[j + 1][c]; }); });
  }

  LINATTN_DEVICE void clear_in(const Rows& rows, Range tokens) const {
#pragma unroll 1
    for (std::int64_t t = tokens.begin; t < tokens.end; ++t) channels_.token(rows, t) = {};
  }

  const Problem& problem_;
  const Channels<Shape> channels_;
  T weights_[kTaps][kChannels] = {};
  T bias_[kChannels] = {};
  T inputs_[kTaps][kChannels] = {};
};

template <class Shape>
class Forward : public Window<Shape> {
  using Base = Window<Shape>;
  using Base::problem_, Base::channels_, Base::inputs_, Base::kTaps, Base::kChannels;
  using typename Base::Stored, typename Base::T;

 public:
  static constexpr int kLongestRun = 8;

  using Base::Base;

  LINATTN_DEVICE int lead() const { return problem_.kept_inputs(); }

  LINATTN_DEVICE void start(std::int64_t row) {
    Base::start(row);
    channels_.load_tap(problem_.initial, row, this->plane_of(-1), dropped_);
  }

  LINATTN_DEVICE void advance(Range run, bool stores) {
    if (this->is_usual(run, kLongestRun, stores)) return slide<true>(run.begin, kLongestRun, true);
    slide<false>(run.begin, static_cast<int>(run.size()), stores);
  }

  LINATTN_DEVICE void restart_sums() {}
  LINATTN_DEVICE void clear(Range tokens) const { this->clear_in(problem_.out, tokens); }

  LINATTN_DEVICE void finish(std::int64_t row) const {
    channels_.store_tap(dropped_, problem_.final, row, this->plane_of(-1));
    unrolled<kTaps - 1>(
        [&](int j) { channels_.store_tap(inputs_[j], problem_.final, row, this->plane_of(j)); });
  }

  LINATTN_DEVICE void store_share(std::int64_t /*walk*/) const {}

 private:
  template <bool kUsual>
  LINATTN_DEVICE void slide(std::int64_t first, int count, bool stores) {
    Stored x[kLongestRun];
    channels_.load_run(problem_.x, first, count, x);
    auto* out = reinterpret_cast<std::byte*>(&channels_.token(problem_.out, first));
#pragma unroll
    for (int i = 0; i < kLongestRun; ++i, out += problem_.out.row_stride) {
      if (i == count) break;
      this->take(x[i]);
      T y[kChannels];
      this->template weigh<kUsual>(y);
      if (kUsual || problem_.silu) unrolled<kChannels>([&](int c) { y[c] *= fast_sigmoid(y[c]); });
      if (stores) *reinterpret_cast<Stored*>(out) = Stored::of(y);
      unrolled<kChannels>([&](int c) { dropped_[c] = inputs_[0][c]; });
      this->shift(inputs_);
    }
  }

  T dropped_[kChannels] = {};  // the input that last left place 0, so place -1
};

template <class Shape>
class Backward : public Window<Shape> {
  using Base = Window<Shape>;
  using Base::problem_, Base::channels_, Base::weights_, Base::inputs_, Base::kTaps,
      Base::kChannels;
  using typename Base::Stored, typename Base::T;

 public:
  static constexpr int kLongestRun = sizeof(Stored) < 16 ? 6 : 3;

  using Base::Base;

  // The input that leaves first came kTaps - 1 tokens ago, and that token needs its window.
  LINATTN_DEVICE int lead() const { return kTaps - 1 + problem_.taps - 1; }

  LINATTN_DEVICE void start(std::int64_t row) {
    Base::start(row);
    state_row_ = row;
    unrolled<kTaps - 1>([&](int j) { places_[j] = j - (kTaps - 1); });
  }

  LINATTN_DEVICE void advance(Range run, bool stores) {
    const bool follows = places_[0] >= 0 && places_[0] == run.begin - (kTaps - 1);
    if (this->is_usual(run, kLongestRun, stores) && follows)
      return slide<true>(run.begin, kLongestRun, true);
    slide<false>(run.begin, static_cast<int>(run.size()), stores);
  }

  LINATTN_DEVICE void restart_sums() {
    unrolled<kChannels>([&](int c) {
      unrolled<kTaps>([&](int j) { weight_grads_[j][c] = 0; });
      bias_grad_[c] = 0;
    });
  }

  LINATTN_DEVICE void clear(Range tokens) const { this->clear_in(problem_.grad.x, tokens); }

  LINATTN_DEVICE void finish(std::int64_t row) {
    unrolled<kTaps - 1>([&](int j) {
      T from_state[kChannels];
      channels_.load_tap(problem_.grad.final, row, this->tap_of(j), from_state);
      unrolled<kChannels>([&](int c) { input_grads_[j][c] += from_state[c]; });
      store_input_grad(j);
    });
  }

  LINATTN_DEVICE void store_share(std::int64_t walk) const {
    const auto share = [&](int row) {
      return problem_.grad.shares.template at<T>(walk, 0, row) + channels_.first();
    };
    this->for_each_tap([&](int j, int c) { share(this->tap_of(j))[c] = weight_grads_[j][c]; });
    unrolled<kChannels>([&](int c) { share(problem_.taps)[c] = bias_grad_[c]; });
  }

 private:
  // In a usual run, the window holds the tokens just before `first`.
  template <bool kUsual>
  LINATTN_DEVICE void slide(std::int64_t first, int count, bool stores) {
    Stored x[kLongestRun];
    Stored grad_out[kLongestRun];
    channels_.load_run(problem_.x, first, count, x);
    channels_.load_run(problem_.grad.out, first, count, grad_out);
    auto* to = kUsual ? reinterpret_cast<std::byte*>(&channels_.token(problem_.grad.x, places_[0]))
                      : nullptr;
#pragma unroll
    for (int i = 0; i < kLongestRun; ++i) {
      if (i == count) break;
      this->take(x[i]);
      places_[kTaps - 1] = first + i;
      add_gradients<kUsual>(grad_out[i]);
      if constexpr (kUsual) {
        *reinterpret_cast<Stored*>(to) = Stored::of(input_grads_[0]);
        to += problem_.grad.x.row_stride;
      } else if (stores) {
        store_input_grad(0);
      }
      this->shift(inputs_);
      this->shift(input_grads_);
      unrolled<kTaps - 1>([&](int j) { places_[j] = places_[j + 1]; });
    }
  }

  template <bool kUsual>
  LINATTN_DEVICE void add_gradients(const Stored& grad_out) {
    T dp[kChannels];
    unrolled<kChannels>([&](int c) { dp[c] = grad_out[c]; });
    if (kUsual || problem_.silu) {
      T p[kChannels];
      this->template weigh<kUsual>(p);
      unrolled<kChannels>([&](int c) { dp[c] *= silu_slope(p[c], fast_sigmoid(p[c])); });
    }
    unrolled<kChannels>([&](int c) {
      input_grads_[kTaps - 1][c] = 0;
      bias_grad_[c] += dp[c];
    });
    this->template for_each_tap<kUsual>([&](int j, int c) {
      input_grads_[j][c] += dp[c] * weights_[j][c];
      weight_grads_[j][c] += dp[c] * inputs_[j][c];
    });
  }

  LINATTN_DEVICE void store_input_grad(int j) const {
    const Place place = places_[j];
    if (place >= 0) {
      channels_.token(problem_.grad.x, place) = Stored::of(input_grads_[j]);
    } else {
      channels_.store_tap(input_grads_[j], problem_.grad.initial, state_row_,
                          static_cast<int>(place) + problem_.taps - 1);
    }
  }

  T input_grads_[kTaps][kChannels] = {};
  T weight_grads_[kTaps][kChannels] = {};
  T bias_grad_[kChannels] = {};
  Place places_[kTaps] = {};
  std::int64_t state_row_ = 0;
};

}  // namespace linattn::cuda::conv
