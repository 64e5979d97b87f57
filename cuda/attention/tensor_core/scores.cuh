// Attention inside a chunk. The scores are all that passes between the warps of a block.
#pragma once

#include "cuda/attention/tensor_core/layout.cuh"

namespace linattn::cuda::attention {

// The place of the tile of readers i and writers j <= i.
LINATTN_DEVICE constexpr int score_index(int i, int j) { return i * (i + 1) / 2 + j; }

// scores[i][j] = weight_j (reader_i . selector_j + bias_j), decayed, for j <= i. The warps share
// out the tiles.
template <class V>
LINATTN_DEVICE void score_chunk(const Problem& problem, Stage<V>& stage, ScoreTiles<V>& to) {
  using S = typename V::Shape;
#pragma unroll 1
  for (int index = warp(); index < ScoreTiles<V>::kCount; index += S::kWarps) {
    int i = 0;
    while (score_index(i + 1, 0) <= index) ++i;
    const int j = index - score_index(i, 0);
    Floats dots = {};
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
      add_product(dots, stage.readers.tile(i, c, Side::kLeft),
                  stage.selectors.tile(j, c, Side::kRight));
    }
    const auto scores = V::SplitOperand::from(Floats::of([&](int e) {
      if (i == j && column_of(e) > row_of(e)) return 0.0F;
      const Token<float>& writer = stage.tokens[j * kTile + column_of(e)];
      float score = dots[e];
      if (V::kSweep == Sweep::kReverse) score = (score + writer.bias) * writer.weight;
      if constexpr (V::kDecays) score *= stage.decay.pair(i, j, e);
      if (!V::kAddsDecayTerms || i != j || column_of(e) != row_of(e)) return score;
      to.diagonal[i * kTile + row_of(e)] = score;
      return 0.0F;
    }));
#pragma unroll
    for (int term = 0; term < V::kTerms; ++term) {
      to.tiles[term][index][lane()] = swap_middle(scores.terms[term]);
    }
    if (V::kRole == Role::kOutput && problem.normalize) {
      RowValues sums = {};
      sums.add_sums([&](int e) { return scores.terms[0][e]; });
      sums.store(to.row_sums[j] + i * kTile);
    }
  }
}

// result^T += contents^T scores^T
template <class V>
LINATTN_DEVICE void read_chunk(Stage<V>& stage, const ScoreTiles<V>& scores,
                               typename V::Accumulators& result) {
  using S = typename V::Shape;
  using Operand = typename V::WideOperand;
#pragma unroll
  for (int j = 0; j < S::kTokenTiles; ++j) {
    const Operand contents = Operand::from(stage.contents.transposed_tile(j, warp(), Side::kLeft));
#pragma unroll
    for (int i = j; i < S::kTokenTiles; ++i) {
#pragma unroll
      for (int term = 0; term < V::kTerms; ++term) {
        const Operand tile = scores.tiles[term][score_index(i, j)][lane()];
        add_product(result[i], contents, swap_middle(tile));
      }
    }
  }
}

}  // namespace linattn::cuda::attention
