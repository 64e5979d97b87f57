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

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) visit(tile);
  }

  // A thread has one vector in each tile of tokens, always at the same columns.
  static constexpr int kLanesPerRow = kWidth / kPerLane;
  LINATTN_DEVICE static int vector_row(int tile) {
    return tile * kTile + thread_index() / kLanesPerRow;
  }
  LINATTN_DEVICE static int vector_column() { return thread_index() % kLanesPerRow * kPerLane; }
  LINATTN_DEVICE static float sum_row(float x) { return sum_lanes<kLanesPerRow>(x); }

  // The threads of a row share out the work that is done once for a token: each takes its token in
  // one of the tiles. The whole warp must call the functions that shuffle.
  LINATTN_DEVICE static int own_tile() { return lane() % kTokenTiles; }
  // Several threads take each token. This is true in one of them.
  LINATTN_DEVICE static bool is_first_owner() { return vector_column() < kTokenTiles * kPerLane; }

  // The sum of share(own_tile()) along the row. Lanes trade half of their tiles at each step.
  template <class Share>
  LINATTN_DEVICE static float sum_own_row(Share share) {
    float sums[kTokenTiles];
    for_each_tile([&](int tile) { sums[tile] = share(tile); });
#pragma unroll
    for (int half = kTokenTiles / 2; half > 0; half /= 2) {
      const bool upper = (own_tile() & half) != 0;
#pragma unroll
      for (int n = 0; n < half; ++n) {
        const float given = upper ? sums[n] : sums[n + half];
        sums[n] = (upper ? sums[n + half] : sums[n]) + __shfl_xor_sync(~0U, given, half);
      }
    }
#pragma unroll
    for (int step = kTokenTiles; step < kLanesPerRow; step *= 2)
      sums[0] += __shfl_xor_sync(~0U, sums[0], step);
    return sums[0];
  }

  // x of the row's thread that took this tile.
  LINATTN_DEVICE static float from_owner(int tile, float x) {
    return __shfl_sync(~0U, x, lane() - own_tile() + tile);
  }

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
    const int own = offset(S::vector_row(0), S::vector_column() / kPerLane);
    return *reinterpret_cast<Halves<kDType>*>(at(tile, 0, own));
  }

  // Any thread's access to the eight columns from 8 `index` on.
  LINATTN_DEVICE Halves<kDType>& vector(int row, int index) {
    return *reinterpret_cast<Halves<kDType>*>(bytes_ + offset(row, index));
  }

  // Rows are tokens and columns are channels.
  LINATTN_DEVICE Halves<kDType> tile(int tokens, int channels, Side side) {
    Halves<kDType> loaded;
    ptx::load_matrices(loaded.pairs, quarter_row(tokens, channels, side == Side::kLeft));
    return side == Side::kLeft ? loaded : swap_middle(loaded);
  }

  LINATTN_DEVICE void store(int tokens, int channels, const Halves<kDType>& tile) {
    const int first = (offset(row_of(0), 0) + lane() % 4 * 4) ^ channels % 4 * 2 * kVectorBytes;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      std::byte* to = at(tokens, channels / 4, first ^ n / 2 * kVectorBytes);
      *reinterpret_cast<std::uint32_t*>(to + n % 2 * 8 * kRowBytes) = tile.pairs[n];
    }
  }

  // Rows are channels and columns are tokens.
  LINATTN_DEVICE Halves<kDType> transposed_tile(int tokens, int channels, Side side) {
    Halves<kDType> loaded;
    ptx::load_matrices_transposed(loaded.pairs,
                                  quarter_row(tokens, channels, side == Side::kRight));
    return side == Side::kLeft ? loaded : swap_middle(loaded);
  }

 private:
  static constexpr int kVectorBytes = 16;
  static constexpr int kRowBytes = S::kLanesPerRow * kVectorBytes;

  // This lane's address for ldmatrix, which takes a tile's four quarters down first, or across.
  LINATTN_DEVICE const void* quarter_row(int tokens, int channels, bool down_first) {
    const int down = down_first ? lane() / 8 % 2 : lane() / 16;
    const int across = down_first ? lane() / 16 : lane() / 8 % 2;
    const int in_first_tile = offset(down * 8 + lane() % 8, across);
    return at(tokens, channels / 4, in_first_tile ^ channels % 4 * 2 * kVectorBytes);
  }

  LINATTN_DEVICE static int offset(int row, int vector) {
    return row * kRowBytes | (vector ^ row % 8) * kVectorBytes;
  }

  // A group is 64 channels, which the permutation does not leave. So a lane needs one register for
  // each offset, and the rest folds into the instruction.
  LINATTN_DEVICE std::byte* at(int tokens, int group, int offset) {
    return bytes_ + offset + (tokens * kTile * kRowBytes + group * 8 * kVectorBytes);
  }

  alignas(16) std::byte bytes_[S::kChunk * kRowBytes];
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
