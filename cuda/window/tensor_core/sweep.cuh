// What the passes share on tensor cores. Scores are [own, other], and a warp holds a tile's row of
// them in registers. They are in units of log 2, and so is the shift in a saved Mix.
#pragma once

#include "cuda/window/tensor_core/feed.cuh"

namespace linattn::cuda::window {

// Which of a run's tokens the warp's own ones meet. They are counted from the run's first.
class Reach {
 public:
  template <class OwnTask>
  LINATTN_DEVICE Reach(const OwnTask& task, int run, Range all) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Range met = task.others(run, warp() * kTile + row_of(2 * half));
      begin_[half] = static_cast<int>(met.begin - all.begin);
      end_[half] = static_cast<int>(met.end - all.begin);
    }
    const bool is_idle = warp() * kTile >= task.size();
    any_begin_ = __shfl_sync(~0U, begin_[0], 0);
    all_begin_ = __shfl_sync(~0U, begin_[1], kWarp - 1);
    all_end_ = __shfl_sync(~0U, end_[0], 0);
    any_end_ = __shfl_sync(~0U, is_idle ? 0 : end_[1], kWarp - 1);
  }

  // Of the `count` tokens from `first` on.
  LINATTN_DEVICE bool meets_any(int first, int count = kTile) const {
    return first < any_end_ && first + count > any_begin_;
  }

  // The scores of the tile that starts at `first`: dots times `factor`, or -inf.
  LINATTN_DEVICE Floats scores(const Floats& dots, float factor, int first) const {
    // Rounded on its own, so that the highest score minus itself is 0 however large it is.
    const Floats scaled = Floats::of([&](int e) { return std::fma(dots[e], factor, 0.0F); });
    if (all_begin_ <= first && first + kTile <= all_end_) return scaled;
    return Floats::of([&](int e) {
      const int half = e / 2 % 2;
      const auto past = static_cast<unsigned>(first + column_of(e) - begin_[half]);
      return past < static_cast<unsigned>(end_[half] - begin_[half]) ? scaled[e]
                                                                     : -kInfinity<float>;
    });
  }

 private:
  int begin_[2];  // for this lane's two rows
  int end_[2];
  int any_begin_, any_end_;
  int all_begin_, all_end_;
};

// Calls meet(stage, reach, the stage's first token in its run) for each stage.
template <class V, class Meet>
LINATTN_DEVICE void for_each_stage(const Problem& problem, Feed<V>& feed, Meet meet) {
#pragma unroll 1
  for (int run = 0; run < V::task(problem).runs(); ++run) {
    const auto task = V::task(problem);
    const Range all = task.all_others(run);
    if (all.size() <= 0) continue;
    const Reach reach(task, run, all);
#pragma unroll 1
    for (int first = 0; first < static_cast<int>(all.size()); first += V::kStage) {
      typename V::Stage& stage = feed.next();
      if (reach.meets_any(first, V::kStage)) meet(stage, reach, first);
    }
  }
}

// One operand of the warp's own tokens. It stays in shared memory if registers are short.
template <class V, Operand kOperand>
class OwnTiles {
  static constexpr int kIndex = static_cast<int>(kOperand);
  static constexpr bool kHeld = V::kHoldsOwn;

 public:
  LINATTN_DEVICE OwnTiles() {
#pragma unroll
    for (int c = 0; kHeld && c < V::kChannelTiles; ++c) held_[c] = loaded(c);
  }

  // own . other, for kCount tiles of a stage's tokens from `first` on
  template <int kCount>
  LINATTN_DEVICE void multiply(typename V::Stage& stage, int first, Floats* dots) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) dots[n] = {};
#pragma unroll
    for (int c = 0; c < V::kChannelTiles; ++c) {
      const typename V::Half own = kHeld ? held_[kHeld ? c : 0] : loaded(c);
#pragma unroll
      for (int n = 0; n < kCount; ++n)
        add_product(dots[n], own, stage.operands[kIndex].tile(first + n, c, Side::kRight));
    }
  }

 private:
  LINATTN_DEVICE static typename V::Half loaded(int c) {
    return V::memory().own[kIndex].tile(warp(), c, Side::kLeft);
  }

  typename V::Half held_[kHeld ? V::kChannelTiles : 1];
};

// sums += weights others, for a tile of a stage's tokens
template <class V>
LINATTN_DEVICE void accumulate(typename V::Sums& sums, const Floats& weights,
                               typename V::Stage& stage, Operand operand, int tile) {
  const auto rounded = V::Half::from(weights);
  auto& others = stage.operands[static_cast<int>(operand)];
#pragma unroll
  for (int c = 0; c < V::kChannelTiles; ++c)
    add_product(sums[c], rounded, others.transposed_tile(tile, c, Side::kRight));
}

// Puts the warp's results in place of its own tokens, from where threads store whole vectors.
template <class V>
LINATTN_DEVICE void publish(const typename V::Sums& sums, RowValues factors,
                            typename V::OwnChunk& to) {
#pragma unroll
  for (int c = 0; c < V::kChannelTiles; ++c) {
    const auto rounded = V::Half::from(Floats::of([&](int e) { return sums[c][e] * factors[e]; }));
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      to.vector(warp() * kTile + row_of(2 * pair), 2 * c + pair / 2).pairs[lane() % 4] =
          rounded.pairs[pair];
    }
  }
}

}  // namespace linattn::cuda::window
