// The gradient of log_decay within a chunk.
//
// Gate t decays every pair of a write before t and a read from t on. What came before the chunk
// writes through S, and what comes after it reads through dS. So with x for a feature:
//
//   dg[t] = <S, dS> + sum_{i >= t} (x_i . dx_i as a reader - x_i . dx_i as a writer in the chunk)
//                   + sum_{j < t} (x_j . dx_j as a writer for dS)
//
// A pair that lies wholly from t on is in the first sum with both signs. It cancels to float32's
// precision, because both of its terms are made of the same rounded operands.
#pragma once

#include "cuda/attention/staged/features.cuh"
#include "cuda/attention/staged/gradient_memory.cuh"

namespace linattn::cuda::attention::staged {

// Adds a warp's sums over 16 channels to those in shared memory.
template <class V>
LINATTN_DEVICE void add_to_sums(Sum sum, int tile, const RowValues& shares) {
  const RowValues totals = row_totals(shares);
  float* to = GradientMemory<V>::get().sums[warp()][sum] + tile * kTile;
  if (lane() % 4 != 0) return;
  to[row_of(0)] += totals.x[0];
  to[row_of(2)] += totals.x[1];
}

// Turns `earlier` into the gradients. A lane has kCount tokens, whose neighbours are kStride lanes
// away.
template <int kStride, int kCount>
LINATTN_DEVICE void sum_gate_terms(float (&earlier)[kCount], const float (&later)[kCount],
                                   float state_product) {
  float after = 0;
#pragma unroll
  for (int n = kCount - 1; n >= 0; --n) {
    const LaneSums sums = LaneSums::of<kStride>(earlier[n]);
    earlier[n] += sums.after + after;
    after += sums.total;
  }
  float before = state_product;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const LaneSums sums = LaneSums::of<kStride>(later[n]);
    earlier[n] += sums.before + before;
    before += sums.total;
  }
}

// The terms of 16 channels, with a decay per token.
template <class V>
class TokenGateGrads {
 public:
  LINATTN_DEVICE void add(Sum sum, int tile, const Floats& x, const Floats& dx) {
    add_row_dots(sum == kEarlierGates ? earlier_[tile] : later_[tile], x, dx);
  }

  LINATTN_DEVICE void publish(const ColumnValues& state_products) const {
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      add_to_sums<V>(kEarlierGates, i, earlier_[i]);
      add_to_sums<V>(kLaterGates, i, later_[i]);
    }
    const float* x = state_products.x;
    const float total = sum_lanes<4>((x[0] + x[1]) + (x[2] + x[3]));
    if (lane() == 0) GradientMemory<V>::get().state_products[warp()] += total;
  }

  // By one warp, once all channels are in the sums.
  LINATTN_DEVICE static void store(const Problem& problem) {
    constexpr int kCount = V::kChunk / kWarp;
    const auto& memory = GradientMemory<V>::get();
    const Chunk& chunk = memory.chunk;
    float grads[kCount];
    float later[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      grads[n] = memory.total(kEarlierGates, n * kWarp + lane());
      later[n] = memory.total(kLaterGates, n * kWarp + lane());
    }
    const float* products = memory.state_products;
    sum_gate_terms<1>(grads, later, (products[0] + products[1]) + (products[2] + products[3]));
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const int row = n * kWarp + lane();
      if (row >= chunk.keys.count) continue;
      *problem.grad.log_decay.at<float>(chunk.batch, chunk.head, chunk.keys.first + row) =
          memory.scalars.gate_has_grad[row] != 0 ? grads[n] : 0;
    }
  }

 private:
  RowValues earlier_[V::kTiles] = {};
  RowValues later_[V::kTiles] = {};
};

// The same with a decay per channel.
template <class V>
class ChannelGateGrads {
 public:
  LINATTN_DEVICE void add(Sum sum, int tile, const Floats& x, const Floats& dx) {
    Floats& terms = sum == kEarlierGates ? earlier_[tile] : later_[tile];
    terms = plus(terms, times(x, dx));
  }

  // Notes the gates whose gradient is exactly 0.
  LINATTN_DEVICE void see(const typename V::Tiles& logs, LiveRows live) {
#pragma unroll
    for (int n = 0; n < V::kTiles * kPerLane; ++n) {
      const int i = n / kPerLane;
      if (!live.has(i, n % kPerLane) || logs[i][n % kPerLane] < kLowestLog<float>)
        zeros_ |= 1U << n;
    }
  }

  LINATTN_DEVICE void store(const Problem& problem, int channels,
                            const ColumnValues& state_products) const {
    typename V::Tiles result;
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const auto element = [&](int n) { return column % 2 + column / 2 * 4 + n % 2 * 2; };
      float grads[2 * V::kTiles];
      float later[2 * V::kTiles];
#pragma unroll
      for (int n = 0; n < 2 * V::kTiles; ++n) {
        grads[n] = earlier_[n / 2][element(n)];
        later[n] = later_[n / 2][element(n)];
      }
      sum_gate_terms<4>(grads, later, state_products.x[column]);
#pragma unroll
      for (int n = 0; n < 2 * V::kTiles; ++n) {
        const bool is_zero = (zeros_ >> (n / 2 * kPerLane + element(n)) & 1) != 0;
        result[n / 2].x[element(n)] = is_zero ? 0 : grads[n];
      }
    }
    using Tensor = RowTiles<DType::kFloat32, V::kTiles>;
    const Rows& rows = problem.grad.log_decay;
    const auto& memory = GradientMemory<V>::get();
    const Tensor tensor(rows, memory.log_decays.grad, problem.key_dim,
                        Tensor::are_aligned(rows, problem.key_dim));
    tensor[channels].store(memory.chunk.keys.rows(), result);
  }

 private:
  typename V::Tiles earlier_ = {};
  typename V::Tiles later_ = {};
  std::uint32_t zeros_ = 0;
};

}  // namespace linattn::cuda::attention::staged
