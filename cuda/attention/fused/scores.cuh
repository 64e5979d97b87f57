// Attention inside a chunk. The scores are all that passes between the warps of a block.
#pragma once

#include "cuda/attention/fused/layout.cuh"

namespace linattn::cuda::attention {

// scores[i][j] = weight_j (reader_i . selector_j + bias_j), for j <= i.
template <bool kLogs, class V>
LINATTN_DEVICE void score_tile(const Problem& problem, Stage<V>& stage, int index,
                               ScoreTiles<V>& to) {
  using S = typename V::Shape;
  int i = 0;
#pragma unroll
  for (int row = 1; row < S::kTokenTiles; ++row) i += index >= pair_index(row, 0) ? 1 : 0;
  const int j = index - pair_index(i, 0);
  Floats dots = {};
  const auto readers = [&](int c) { return stage.readers.tile(i, c, Side::kLeft); };
  const auto selectors = [&](int c) { return stage.selectors.tile(j, c, Side::kRight); };
  if constexpr (kLogs && has_features(V::kReader)) {
#pragma unroll 1
    for (int c = 0; c < S::kWarps; ++c) add_product_with_logs(dots, readers(c), selectors(c));
  } else {
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) add_product(dots, readers(c), selectors(c));
  }
  const auto scores = V::WideOperand::from(Floats::of([&](int e) {
    const int writer = j * kTile + column_of(e);
    float score = dots[e];
    if (V::kRole == Role::kKeyGrad) score += stage.biases[writer];
    if (V::kSweep == Sweep::kReverse) score *= stage.weights[writer];
    return i * kTile + row_of(e) < writer ? 0 : score;
  }));
  to.tiles[index][lane()] = swap_middle(scores);
  if (V::kRole == Role::kOutput && problem.normalize) {
    RowValues sums = {};
    sums.add_sums([&](int e) { return scores[e]; });
    sums.store(to.row_sums[j] + i * kTile);
  }
}

// The warps share out the tiles.
template <bool kLogs, class V>
LINATTN_DEVICE void score_chunk(const Problem& problem, Stage<V>& stage, ScoreTiles<V>& to) {
#pragma unroll
  for (int first = 0; first < ScoreTiles<V>::kCount; first += V::Shape::kWarps) {
    const bool all_warps = first + V::Shape::kWarps <= ScoreTiles<V>::kCount;
    const int index = first + reread::warp();
    if (all_warps || index < ScoreTiles<V>::kCount) score_tile<kLogs>(problem, stage, index, to);
  }
}

// result^T += contents^T scores^T
template <bool kLogs, class V>
LINATTN_DEVICE void read_chunk(const typename V::ContentTiles& contents,
                               const ScoreTiles<V>& scores, typename V::Accumulators& result) {
  using S = typename V::Shape;
  using Operand = typename V::WideOperand;
#pragma unroll
  for (int j = 0; j < S::kTokenTiles; ++j) {
    const Operand written = Operand::from(expanded<kLogs, V::kContent>(contents[j]));
#pragma unroll
    for (int i = j; i < S::kTokenTiles; ++i) {
      const Operand tile = scores.tiles[pair_index(i, j)][lane()];
      add_product(result[i], written, swap_middle(tile));
    }
  }
}

}  // namespace linattn::cuda::attention
