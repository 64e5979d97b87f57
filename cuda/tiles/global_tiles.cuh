// Chunks of a 16-bit tensor in global memory, moved 16 bytes to a thread.
#pragma once

#include "base/views.h"
#include "cuda/tiles/shared_tiles.cuh"
#include "cuda/tiles/token_chunk.cuh"

namespace linattn::cuda {

// This thread's vectors of one head, whose `width` is a multiple of 8. S is a ChunkShape.
template <DType kDType, class S>
class GlobalVectors {
 public:
  using Vector = Halves<kDType>;
  using Tokens = TokenChunk<S::kChunk>;

  LINATTN_DEVICE GlobalVectors(const Rows& rows, std::int64_t batch, int head, int width)
      : rows_(rows),
        in_width_(S::vector_column() < width),
        column_(rows.at(batch, head) + (in_width_ ? S::vector_column() * size_of(kDType) : 0)) {}

  LINATTN_DEVICE bool has(const Tokens& chunk, int tile) const {
    return in_width_ && S::vector_row(tile) < chunk.size();
  }

  // Starts the copy of a chunk. What lies beyond its tokens or the head's width becomes zero.
  LINATTN_DEVICE void fetch(const Tokens& chunk, HalfChunk<kDType, S>& to) const {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      const bool present = has(chunk, tile);
      const std::byte* from = address(chunk, tile);
      ptx::copy_async(&to.vector(tile), present ? from : column_, present);
    }
  }

  LINATTN_DEVICE Vector load(const Tokens& chunk, int tile) const {
    const auto* from = reinterpret_cast<const Vector*>(address(chunk, tile));
    return has(chunk, tile) ? *from : Vector{};
  }

  LINATTN_DEVICE void store(const Tokens& chunk, int tile, const Vector& vector) const {
    auto* to = reinterpret_cast<Vector*>(address(chunk, tile));
    if (has(chunk, tile)) *to = vector;
  }

 private:
  LINATTN_DEVICE std::byte* address(const Tokens& chunk, int tile) const {
    return column_ + chunk.token(S::vector_row(0)) * rows_.row_stride +
           tile * kTile * chunk.direction * rows_.row_stride;
  }

  const Rows& rows_;
  const bool in_width_;
  std::byte* const column_;
};

}  // namespace linattn::cuda
