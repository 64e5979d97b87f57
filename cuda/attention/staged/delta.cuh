// What only the delta rule needs of a chunk: its gate, and M = A (I + beta A)^-1 (format.h).
#pragma once

#include "attention/rules/delta.h"
#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

LINATTN_DEVICE float load_beta(const Problem& problem, const Chunk& chunk, int row) {
  const auto gates = DeltaRule::beta_of<float>(problem, chunk.batch, chunk.head);
  return row < chunk.keys.count ? gates(chunk.keys.first + row) : 0;
}

LINATTN_DEVICE void store_beta_grad(const Problem& problem, const Chunk& chunk, int row,
                                    float grad) {
  if (row >= chunk.keys.count) return;
  const std::int64_t token = chunk.keys.first + row;
  *problem.grad.beta.at<float>(chunk.batch, chunk.head, token) =
      problem.mask.ignores(chunk.batch, token) ? 0 : grad;
}

// The sum of the squares of K K^T, over the square of its trace. That is 1 just if all keys lie on
// one line. `squares` are this lane's shares of the diagonal.
template <class V>
LINATTN_DEVICE float collinearity_of(const Floats (&products)[V::kPairs],
                                     const RowValues (&squares)[V::kTiles]) {
  float sum = 0;
  float trace = 0;
#pragma unroll
  for (int i = 0; i < V::kTiles; ++i) {
    trace += squares[i].x[0] + squares[i].x[1];
#pragma unroll
    for (int j = 0; j <= i; ++j)
      sum += (i == j ? 1.0F : 2.0F) * dot(products[pair_index(i, j)], products[pair_index(i, j)]);
  }
  trace = sum_lanes(trace);
  return trace > 0 ? sum_lanes(sum) / trace / trace : 0;
}

// M = A - A beta M on one tile of the diagonal, row by row in float32. A series in A would cancel
// badly when keys repeat.
LINATTN_DEVICE Floats substitute(Floats tile, const ColumnValues& betas) {
  const Floats coefficients = times(tile, betas);
#pragma unroll
  for (int j = 1; j < kTile - 1; ++j) {
    const Floats row = Floats::of([&](int e) {
      return e / 2 % 2 == j / 8 && e / 4 * 8 < j ? __shfl_sync(~0U, tile[e], j % 8 * 4 + lane() % 4)
                                                 : 0;
    });
#pragma unroll
    for (int half = (j + 1) / 8; half < 2; ++half) {
      const float coefficient =
          __shfl_sync(~0U, coefficients[j % 2 + j / 8 * 4 + 2 * half], lane() / 4 * 4 + j % 8 / 2);
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        if (e / 2 % 2 == half && e / 4 * 8 < j)
          tile.x[e] -= coefficient * row[e % 2 + e / 4 * 4 + j / 8 * 2];
      }
    }
  }
  return tile;
}

// The same by tiles, on tensor cores. betas(j) is beta for tile j, as ColumnValues.
template <class V, class Strengths>
LINATTN_DEVICE void store_corrections(const Floats (&overlaps)[V::kPairs], Strengths betas,
                                      typename V::Triangle& to) {
  using Operand = Split<V::kMatrixTerms>;
  const auto coefficients = [&](const Floats& tile, int j) {
    return Operand::from(negated(times(tile, betas(j))));
  };
  Operand transposes[V::kPairs];
#pragma unroll
  for (int i = 0; i < V::kTiles; ++i) {
    const Floats diagonal = substitute(overlaps[pair_index(i, i)], betas(i));
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      Floats tile = diagonal;
      if (j < i) {
        tile = overlaps[pair_index(i, j)];
#pragma unroll
        for (int l = j; l < i; ++l)
          add_product(tile, coefficients(overlaps[pair_index(i, l)], l),
                      transposes[pair_index(l, j)]);
        add_product(tile, coefficients(diagonal, i), transposed(Operand::from(tile)));
      }
      to[pair_index(i, j)].store(tile);
      if (i + 1 < V::kTiles) transposes[pair_index(i, j)] = transposed(Operand::from(tile));
    }
  }
}

}  // namespace linattn::cuda::attention::staged
