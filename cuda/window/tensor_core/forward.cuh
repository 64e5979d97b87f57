// The forward pass: a softmax that is rescaled whenever a stage raises a query's highest score.
#pragma once

#include "cuda/window/tensor_core/sweep.cuh"

namespace linattn::cuda::window {

template <class V>
class Output {
  static constexpr int kTiles = V::kStage / kTile;
  using OwnRows = WarpRows<V, kOwnTokens>;

 public:
  LINATTN_DEVICE explicit Output(const Problem& problem) : problem_(problem) {}

  LINATTN_DEVICE void run() {
    Feed<V> feed(problem_);
    const OwnTiles<V, Operand::kScores> queries;
    const float factor = static_cast<float>(problem_.scale) * kLog2E;
    for_each_stage(problem_, feed, [&](typename V::Stage& stage, const Reach& reach, int first) {
      Floats scores[kTiles] = {};
      RowValues highest = highest_;
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        if (!reach.meets_any(first + n * kTile)) continue;
        queries.template multiply<1>(stage, n, &scores[n]);
        scores[n] = reach.scores(scores[n], factor, first + n * kTile);
#pragma unroll
        for (int e = 0; e < kPerLane; ++e)
          highest.x[e / 2 % 2] = std::fmax(highest[e], scores[n][e]);
      }
      const RowValues shifts = rescale(highest);
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        if (!reach.meets_any(first + n * kTile)) continue;
        const Floats weights =
            Floats::of([&](int e) { return ptx::exp2(scores[n][e] - shifts[e]); });
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) sums_.x[e / 2 % 2] += weights[e];
        accumulate<V>(numerators_, weights, stage, Operand::kValues, n);
      }
    });
    finish();
  }

 private:
  LINATTN_DEVICE typename V::OwnTask task() const { return V::task(problem_); }

  // Takes this lane's highest scores, and returns the rows' shifts.
  LINATTN_DEVICE RowValues rescale(RowValues highest) {
    RowValues shifts;
    RowValues kept;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_row = max_lanes<4>(highest.x[half]);
      shifts.x[half] = shift_for<float>(of_row);
      kept.x[half] = ptx::exp2(highest_.x[half] - shifts.x[half]);
      highest_.x[half] = of_row;
      sums_.x[half] *= kept.x[half];
    }
#pragma unroll
    for (Floats& tile : numerators_) tile = Floats::of([&](int e) { return tile[e] * kept[e]; });
    return shifts;
  }

  LINATTN_DEVICE void finish() {
    auto& memory = V::memory();
    const int width = problem_.value.width;
    const auto rows_of = [&](const Rows& first, const Rows& second) {
      return OwnRows(task().size(), [&](int tensor, int row) {
        const Rows& rows = tensor == 0 ? first : second;
        return rows ? task().of_query(rows, task().head(), task().token(row)) : nullptr;
      });
    };
    typename V::Half far[OwnRows::kVectors];
    rows_of(problem_.far, problem_.far).load(0, width, far);

    RowValues inverses;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_.x[half] = sum_lanes<4>(sums_.x[half]);
      inverses.x[half] = sums_.x[half] == 0 ? 0 : ptx::reciprocal(sums_.x[half]);
    }
    __syncthreads();
    publish<V>(numerators_, inverses, memory.own[0]);
    publish_mix();
    __syncthreads();

    const OwnRows results = rows_of(problem_.out, problem_.near);
    results.for_each_vector(0, width, [&](int n, int row, int vector, auto* to, bool exists) {
      if (!exists) return;
      const Mix<float> mix = memory.mixes[row];
      const auto near = memory.own[0].vector(row, vector);
      *to = V::Half::from(
          Floats::of([&](int e) { return near[e] * mix.near_share + far[n][e] * mix.far_share; }));
    });
    if (!problem_.near) return;
    results.for_each_vector(1, width, [&](int /*n*/, int row, int vector, auto* to, bool exists) {
      if (exists) *to = memory.own[0].vector(row, vector);
    });
  }

  // Of the four lanes that share two rows, the first two take one each.
  LINATTN_DEVICE void publish_mix() const {
    const bool is_lower = lane() % 4 == 1;
    const int row = warp() * kTile + row_of(is_lower ? 2 : 0);
    if (lane() % 4 > 1 || row >= task().size()) return;
    const float highest = is_lower ? highest_.x[1] : highest_.x[0];
    auto mix = Mix<float>::of(problem_, task().history().batch(), task().head(), task().token(row),
                              highest * (1 / kLog2E), is_lower ? sums_.x[1] : sums_.x[0]);
    mix.shift = shift_for<float>(highest);
    V::memory().mixes[row] = mix;
    if (problem_.mixes)
      *task().template of_query<Mix<float>>(problem_.mixes, task().head(), task().token(row)) = mix;
  }

  const Problem& problem_;
  typename V::Sums numerators_ = {};
  RowValues highest_ = RowValues::all(-kInfinity<float>);
  RowValues sums_ = {};  // of this lane's weights
};

}  // namespace linattn::cuda::window
