// dq of a task's own queries, or dk and dv of its own keys; window/problem.h has the equations.
#pragma once

#include "cuda/window/tensor_core/sweep.cuh"

namespace linattn::cuda::window {

template <class V>
class Gradient {
  // Tiles of other tokens that share each load of the own ones from shared memory.
  static constexpr int kAtOnce = V::kHoldsOwn ? 1 : 2;

 public:
  LINATTN_DEVICE explicit Gradient(const Problem& problem) : problem_(problem) {}

  LINATTN_DEVICE void run() {
    const QueryTerms<float> own_terms[2] = {terms_of_row(0), terms_of_row(2)};
    Feed<V> feed(problem_);
    const OwnTiles<V, Operand::kScores> of_scores;
    const OwnTiles<V, Operand::kValues> of_values;
    const auto scale = static_cast<float>(problem_.scale);
    typename V::Sums grads = {};
    typename V::Sums value_grads = {};
    for_each_stage(problem_, feed, [&](typename V::Stage& stage, const Reach& reach, int first) {
#pragma unroll 1
      for (int top = 0; top < V::kStage / kTile; top += kAtOnce) {
        if (!reach.meets_any(first + top * kTile, kAtOnce * kTile)) continue;
        Floats products[kAtOnce];
        Floats dots[kAtOnce];
        of_scores.template multiply<kAtOnce>(stage, top, products);
        of_values.template multiply<kAtOnce>(stage, top, dots);
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int tile = top + n;
          const Floats scores = reach.scores(products[n], scale * kLog2E, first + tile * kTile);
          Floats shares;
          Floats score_grads;
#pragma unroll
          for (int e = 0; e < kPerLane; ++e) {
            const QueryTerms<float> query =
                V::kOwnsKeys ? stage.terms[tile * kTile + column_of(e)] : own_terms[e / 2 % 2];
            shares.x[e] = ptx::exp2(scores[e] - query.shift) * query.factor;
            score_grads.x[e] = shares[e] * (dots[n][e] - query.delta);
          }
          accumulate<V>(grads, score_grads, stage, Operand::kScores, tile);
          if (V::kOwnsKeys) accumulate<V>(value_grads, shares, stage, Operand::kValues, tile);
        }
      }
    });
    __syncthreads();
    publish<V>(grads, RowValues::all(scale), V::memory().own[0]);
    if (V::kOwnsKeys) publish<V>(value_grads, RowValues::all(1), V::memory().own[1]);
    __syncthreads();
    add_published();
  }

 private:
  LINATTN_DEVICE typename V::OwnTask task() const { return V::task(problem_); }

  LINATTN_DEVICE QueryTerms<float> terms_of_row(int e) const {
    const int row = warp() * kTile + row_of(e);
    if (V::kOwnsKeys || row >= task().size()) return {};
    return *task().template of_query<QueryTerms<float>>(problem_.grad.terms, task().head(),
                                                        task().token(row));
  }

  LINATTN_DEVICE void add_published() const {
    constexpr int kResults = V::kOwnsKeys ? 2 : 1;
    using OwnRows = WarpRows<V, kOwnTokens>;
    const OwnRows rows(task().size(), [&](int operand, int row) {
      return task().own_grad(static_cast<Operand>(operand), row).data;
    });
    typename V::Half before[kResults][OwnRows::kVectors];
#pragma unroll
    for (int i = 0; i < kResults; ++i)
      rows.load(i, task().width(static_cast<Operand>(i)), before[i]);
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      const auto add = [&](int n, int row, int vector, auto* to, bool exists) {
        const auto added = V::memory().own[i].vector(row, vector);
        if (exists)
          *to = V::Half::from(Floats::of([&](int e) { return before[i][n][e] + added[e]; }));
      };
      rows.for_each_vector(i, task().width(static_cast<Operand>(i)), add);
    }
  }

  const Problem& problem_;
};

}  // namespace linattn::cuda::window
