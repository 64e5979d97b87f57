// A chunk in shared memory, a row per token. Warps see it as 16 x 16 tiles. Single threads see it
// as vectors of eight columns, 16 bytes of a 16-bit tensor.
#pragma once

#include "cuda/tiles/fragments.cuh"

namespace linattn::cuda {

// Rows are padded with zeros to kWidth, a multiple of 64. The block has a warp for each 16 columns.
template <int kPaddedWidth, int kTokens>
struct ChunkShape {
  static constexpr int kWidth = kPaddedWidth;
  static constexpr int kChunk = kTokens;
  static constexpr int kWarps = kWidth / kTile;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kTokenTiles = kChunk / kTile;

  // A thread has one vector in each tile of tokens, always at the same columns.
  static constexpr int kLanesPerRow = kWidth / kPerLane;
  LINATTN_DEVICE static int vector_row(int tile) {
    return tile * kTile + thread_index() / kLanesPerRow;
  }
  LINATTN_DEVICE static int vector_column() { return thread_index() % kLanesPerRow * kPerLane; }
  LINATTN_DEVICE static float sum_row(float x) { return sum_lanes<kLanesPerRow>(x); }

  // This thread's columns of one padded row.
  LINATTN_DEVICE static Floats vector_of(const float* row) {
    return *reinterpret_cast<const Floats*>(row + vector_column());
  }
};

// Vectors are permuted within each row, so that eight rows of one column lie in different banks.
template <DType kDType, class S>
class HalfChunk {
 public:
  LINATTN_DEVICE Halves<kDType>& vector(int tile) {
    return at(tile, S::vector_row(0), S::vector_column() / kPerLane);
  }

  // Rows are tokens and columns are channels.
  LINATTN_DEVICE Halves<kDType> tile(int tokens, int channels, Side side) {
    Halves<kDType> loaded;
    ptx::load_matrices(loaded.pairs, quarter_row(tokens, channels, side == Side::kLeft));
    return side == Side::kLeft ? loaded : swap_middle(loaded);
  }

  // Rows are channels and columns are tokens.
  LINATTN_DEVICE Halves<kDType> transposed_tile(int tokens, int channels, Side side) {
    Halves<kDType> loaded;
    ptx::load_matrices_transposed(loaded.pairs,
                                  quarter_row(tokens, channels, side == Side::kRight));
    return side == Side::kLeft ? loaded : swap_middle(loaded);
  }

 private:
  // This lane's address for ldmatrix, which takes a tile's four quarters down first, or across.
  LINATTN_DEVICE const void* quarter_row(int tokens, int channels, bool down_first) {
    const int down = down_first ? lane() / 8 % 2 : lane() / 16;
    const int across = down_first ? lane() / 16 : lane() / 8 % 2;
    return &at(tokens, down * 8 + lane() % 8, 2 * channels + across);
  }

  // Indexed so that all but the permutation folds into an instruction's offset.
  LINATTN_DEVICE Halves<kDType>& at(int tokens, int row, int vector) {
    return vectors_[tokens][row][vector / 8][vector % 8 ^ row % 8];
  }

  Halves<kDType> vectors_[S::kTokenTiles][kTile][S::kLanesPerRow / 8][8];
};

// Takes transposed tiles from warps and gives vectors to threads. Rows are padded, and the halves
// of every second four vectors exchanged, so that neither side has bank conflicts.
template <class S>
class FloatChunk {
 public:
  // This warp's 16 channels.
  LINATTN_DEVICE void store_transposed(int tokens, const Floats& tile) {
    const int channel = swapped(warp() * kTile + row_of(0));
#pragma unroll
    for (int e = 0; e < kPerLane; ++e)
      rows_[tokens][column_of(e)][channel + e / 2 % 2 * 8] = tile[e];
  }

  LINATTN_DEVICE Floats vector(int tile) const {
    const float* row = rows_[tile][S::vector_row(0)];
    const Quad low = *reinterpret_cast<const Quad*>(row + swapped(S::vector_column()));
    const Quad high = *reinterpret_cast<const Quad*>(row + swapped(S::vector_column() + 4));
    return Floats::of([&](int e) { return e < 4 ? low.x[e] : high.x[e - 4]; });
  }

 private:
  struct alignas(16) Quad {
    float x[4];
  };

  LINATTN_DEVICE static int swapped(int channel) { return channel ^ channel / 32 % 2 * 4; }

  alignas(16) float rows_[S::kTokenTiles][kTile][S::kWidth + 4];
};

}  // namespace linattn::cuda
