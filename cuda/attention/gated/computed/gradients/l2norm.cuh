// The two steps of "l2norm" that need whole rows of q and k: before all rounds, and after them.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::gradients {

// A warp takes a tile of tokens, and four lanes a row. Tensor cores find the rows' dot products.
template <class R, bool kAligned>
class L2Norm {
  using Half = typename R::Half;
  static_assert(R::kTiles == kWarps);

  // A lane has this many vectors of each row in flight. It has two rows of q and two of k.
  static constexpr int kVectors = !kAligned ? 1 : R::kBlocks == 3 ? 2 : 4;
  static constexpr int kRows = 4;
  // A mean squared cosine. With r and du in one term, p keys that take turns at beta = 2 cost the
  // gradients about 2e-2 / sqrt(p), and this catches those up to p = 5.
  static constexpr float kSimilarKeys = 0.1F;

  using Batch = Half[kRows][kVectors];

 public:
  LINATTN_DEVICE L2Norm(const Tensors& tensors, int key_dim)
      : tensors_(tensors), memory_(Memory<R>::get()), batches_(ceil_div(key_dim, 32 * kVectors)) {}

  LINATTN_DEVICE void find_factors() {
#pragma unroll 1
    for (int batch = 0; batch < batches_; ++batch) {
      Batch inputs;
      load(Tensors::kInputs, batch, inputs);
      add_dots(inputs, inputs);
    }
    float likeness = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float norm = inverse_norm(dot_of(row));
      if (lane() % 4 == 0) memory_.norms[input(row)][token(row)] = norm;
      if (R::kRemainders && input(row) == kKey) likeness += squared_cosines(row, norm);
    }
    if constexpr (R::kRemainders) {
      const float mean = sum_lanes(likeness) / (2 * 8 * 7);
      if (lane() == 0) memory_.similar_keys[warp()] = mean > kSimilarKeys;
    }
  }

  // Takes the part along each input out of its gradient, which the block has stored. The last batch
  // completes the dot products, so only the others are loaded twice.
  LINATTN_DEVICE void project() {
#pragma unroll 1
    for (int n = 0; n < 2 * batches_ - 1; ++n) {
      const int batch = n < batches_ ? n : n - batches_;
      Batch inputs;
      Batch grads;
      load(Tensors::kInputs, batch, inputs);
      load(Tensors::kInputGrads, batch, grads);
      if (n < batches_) add_dots(inputs, grads);
      if (n < batches_ - 1) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float norm = memory_.norms[input(row)][token(row)];
        const auto along = RowValues::all(dot_of(row) * norm * norm);
        const RowPlace to = place(Tensors::kInputGrads, row, batch);
#pragma unroll
        for (int v = 0; v < kVectors; ++v)
          to.store<kAligned>(64 * v,
                             Half::from(minus(times(grads[row][v]), times(inputs[row][v], along))));
      }
    }
  }

 private:
  LINATTN_DEVICE static constexpr int input(int row) { return row / 2; }
  LINATTN_DEVICE static int token(int row) { return warp() * kTile + row_of(2 * row); }

  LINATTN_DEVICE RowPlace place(int first_tensor, int row, int batch) const {
    return memory_.place(tensors_, first_tensor + input(row), token(row),
                         (batch * kVectors * 4 + lane() % 4) * 16,
                         memory_.is_live(input(row), token(row)));
  }

  LINATTN_DEVICE void load(int first_tensor, int batch, Batch& to) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const RowPlace from = place(first_tensor, row, batch);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) to[row][v] = from.load<kAligned, Half>(64 * v);
    }
  }

  // As a tile, a vector has half of its token's channels in each of the lane's two rows.
  LINATTN_DEVICE void add_dots(const Batch& a, const Batch& b) {
#pragma unroll
    for (int n = 0; n < kRows * kVectors; ++n)
      add_product(products_[n % kRows], a[n % kRows][n / kRows], b[n % kRows][n / kRows]);
  }
  LINATTN_DEVICE float dot_of(int row) const {
    const RowValues halves = RowValues::diagonal_of(products_[row]);
    return halves.x[0] + halves.x[1];
  }

  // This lane's share of those between the eight different tokens that the warp has in one row.
  LINATTN_DEVICE float squared_cosines(int row, float norm) const {
    float sum = 0;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float cosine = (products_[row][e] + products_[row][6 + e]) * norm *
                           __shfl_sync(~0U, norm, 4 * column_of(e));
      sum += column_of(e) == row_of(e) ? 0 : cosine * cosine;
    }
    return sum;
  }

  const Tensors& tensors_;
  Memory<R>& memory_;
  int batches_;
  Floats products_[kRows] = {};
};

}  // namespace linattn::cuda::attention::gated::gradients
