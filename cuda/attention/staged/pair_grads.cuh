// The gradients of a chunk's products of features: d(out) U^T for Q K^T, and -dv U^T for K K^T.
// The warps share out the tiles.
#pragma once

#include "cuda/attention/staged/delta.cuh"
#include "cuda/attention/staged/gradient_memory.cuh"
#include "cuda/attention/staged/token_decay.cuh"

namespace linattn::cuda::attention::staged {

template <class V>
class PairGrads {
  static constexpr int kPerWarp = ceil_div(V::kPairs, kBlockWarps);

 public:
  // One tile of values.
  LINATTN_DEVICE void add(const typename V::ValueOperands& values) {
    for_each_own([&](int n, int i, int j) {
      const auto written = values.writes[0][j].load_transposed(Side::kRight);
      add_product(scores_[n], values.given[0][i].load_transposed(Side::kLeft), written);
      if constexpr (V::kErases)
        add_product(overlaps_[n], values.writes[1][i].load_transposed(Side::kLeft), written);
    });
  }

  // Applies all that is a number per token. The diagonal of du r^T is the gradient of beta.
  LINATTN_DEVICE void publish(const Problem& problem) const {
    auto& memory = GradientMemory<V>::get();
    const auto& scalars = memory.scalars;
    for_each_own([&](int n, int i, int j) {
      const auto of_reader = [&](const float* all) { return RowValues::load(all + i * kTile); };
      const auto betas = ColumnValues::load(scalars.betas + j * kTile);
      const auto key_norms = of_reader(scalars.key_norm);
      Floats scores = scores_[n];
      if (V::kQuotient) scores = plus(scores, times(of_reader(scalars.bias)));
      scores = times(scores, of_reader(scalars.weight), of_reader(scalars.query_norm), betas);
      memory.pair_grads[0][pair_index(i, j)].store(weigh_pairs<V>(scores, scalars, i, j, 0));
      if constexpr (V::kErases) {
        const Floats overlaps = times(overlaps_[n], of_reader(scalars.betas), key_norms, betas);
        memory.pair_grads[1][pair_index(i, j)].store(
            weigh_pairs<V>(negated(overlaps), scalars, i, j, 0));
      }
      if (i != j || lane() % 4 != lane() / 8) return;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto on_diagonal = [&](const Floats& x) {
          return lane() / 4 % 2 == 0 ? x[6 * half] : x[6 * half + 1];
        };
        const int row = i * kTile + row_of(2 * half);
        memory.undecayed_grads[0][row] = on_diagonal(scores) * key_norms.x[half];
        if (V::kErases) store_beta_grad(problem, memory.chunk, row, on_diagonal(overlaps_[n]));
      }
    });
  }

 private:
  // Calls visit(n, readers, writers) on this warp's tiles.
  template <class Visit>
  LINATTN_DEVICE static void for_each_own(Visit visit) {
#pragma unroll
    for (int n = 0; n < kPerWarp; ++n) {
      const int index = warp() + n * kBlockWarps;
      int i = 0;
#pragma unroll
      for (int later = 1; later < V::kTiles; ++later) i += index >= pair_index(later, 0) ? 1 : 0;
      if (index < V::kPairs) visit(n, i, index - pair_index(i, 0));
    }
  }

  Floats scores_[kPerWarp] = {};
  Floats overlaps_[kPerWarp] = {};
};

}  // namespace linattn::cuda::attention::staged
