// Tiles of a tensor in global memory, straight to and from a warp's registers. Rows are tokens.
//
// A lane's four columns of a tile stand for four neighbouring channels, so that one access moves
// them. No product notices, since all of its operands number the channels alike.
#pragma once

#include "base/sequences.h"
#include "cuda/tiles/split_tiles.cuh"

namespace linattn::cuda {

// The channel that a tile's row or column stands for.
LINATTN_DEVICE int channel_at(int place) { return place % 8 / 2 * 4 + place / 8 * 2 + place % 2; }

// A number for each of a tile's 16 channels, from an array that is aligned and padded.
LINATTN_DEVICE ColumnValues load_channels(const float* from) {
  return reinterpret_cast<const ColumnValues*>(from)[lane() % 4];
}

// Of the first row's lanes.
LINATTN_DEVICE void store_channels(float* to, const ColumnValues& values) {
  if (lane() < 4) reinterpret_cast<ColumnValues*>(to)[lane()] = values;
}

// Which of this lane's rows exist: bit n is for token 8 n + lane / 4 of a chunk.
struct LiveRows {
  std::uint32_t bits;

  LINATTN_DEVICE static LiveRows first(int tokens) {
    return {(1U << static_cast<unsigned>(tokens + 7 - lane() / 4) / 8) - 1};
  }
};

// 16 channels of kTiles tiles of tokens, in one head's rows of any width and alignment.
template <DType kDType, int kTiles>
class RowTiles {
  static constexpr int kSize = size_of(kDType);
  using Element = std::conditional_t<kSize == 2, std::uint16_t, std::uint32_t>;

  // A lane's part of one row.
  struct alignas(4 * kSize) Words {
    std::uint32_t x[kSize];
  };

 public:
  using Tile = std::conditional_t<kSize == 2, Halves<kDType>, Floats>;

  // At the start of `first`, which is one of `rows`. It moves single elements unless `aligned`,
  // which says that the width and all addresses are multiples of four of them. Code that runs
  // rarely passes reread::lane().
  LINATTN_DEVICE RowTiles(const Rows& rows, std::byte* first, int width, bool aligned,
                          int own_lane = lane())
      : first_(first + own_lane / 4 * rows.row_stride + own_lane % 4 * sizeof(Words)),
        stride_(rows.row_stride),
        width_(width - own_lane % 4 * 4),
        aligned_(aligned) {}

  // The place that many tiles of channels further on.
  LINATTN_DEVICE RowTiles operator[](int channels) const {
    RowTiles moved = *this;
    moved.first_ += channels * kTile * kSize;
    moved.width_ -= channels * kTile;
    return moved;
  }

  LINATTN_DEVICE void advance(int tokens) { first_ += tokens * stride_; }

  // Brings the rows that many tokens further on into the L2 cache. A lane asks for one row.
  LINATTN_DEVICE void prefetch(int tokens, LiveRows live) const {
    static_assert(kTiles <= 2);
    const int row = lane() % 4;
    if (width_ > 0 && (live.bits >> row & 1) != 0)
      ptx::prefetch(first_ + (tokens + 8 * row) * stride_);
  }

  // What is not there reads as zero.
  LINATTN_DEVICE void load(LiveRows live, Tile (&to)[kTiles]) const {
    Words rows[2 * kTiles] = {};
    for_each_row(
        live, [&](int row, const Words* from) { rows[row] = *from; },
        [&](int row, int n, const Element* from) {
          rows[row].x[n * kSize / 4] |= std::uint32_t{*from} << n * kSize % 4 * 8;
        });
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const std::uint32_t* upper = rows[2 * i].x;
      const std::uint32_t* lower = rows[2 * i + 1].x;
      if constexpr (kSize == 2) {
        to[i] = {{upper[0], lower[0], upper[1], lower[1]}};
      } else {
        to[i] = Floats::of([&](int e) {
          return __uint_as_float((e / 2 % 2 == 0 ? upper : lower)[e % 2 + e / 4 * 2]);
        });
      }
    }
  }

  LINATTN_DEVICE void store(LiveRows live, const Tile (&from)[kTiles]) const {
    const auto words = [&](int row) {
      const Tile& tile = from[row / 2];
      if constexpr (kSize == 2) {
        return Words{{tile.pairs[row % 2], tile.pairs[row % 2 + 2]}};
      } else {
        const float* x = tile.x + row % 2 * 2;
        return Words{{__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[4]),
                      __float_as_uint(x[5])}};
      }
    };
    for_each_row(
        live, [&](int row, Words* to) { *to = words(row); },
        [&](int row, int n, Element* to) {
          *to = static_cast<Element>(words(row).x[n * kSize / 4] >> n * kSize % 4 * 8);
        });
  }

 private:
  // Calls whole(row, address) on each of this lane's rows, or else single(row, n, address) on each
  // of their elements.
  template <class Whole, class Single>
  LINATTN_DEVICE void for_each_row(LiveRows live, Whole whole, Single single) const {
    std::byte* address = first_;
    if (aligned_) {
      if (width_ <= 0) live = {};
#pragma unroll
      for (int row = 0; row < 2 * kTiles; ++row, address += 8 * stride_) {
        if ((live.bits >> row & 1) != 0) whole(row, reinterpret_cast<Words*>(address));
      }
      return;
    }
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row, address += 8 * stride_) {
      const int present = (live.bits >> row & 1) != 0 ? width_ : 0;
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (n < present) single(row, n, reinterpret_cast<Element*>(address) + n);
      }
    }
  }

  std::byte* first_;
  std::int64_t stride_;
  int width_;  // from this lane's first channel on
  bool aligned_;
};

}  // namespace linattn::cuda
