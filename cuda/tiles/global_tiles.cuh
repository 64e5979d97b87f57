// Chunks of a 16-bit tensor in global memory, moved 16 bytes to a thread.
#pragma once

#include "base/views.h"
#include "cuda/tiles/shared_tiles.cuh"
#include "cuda/tiles/token_chunk.cuh"

namespace linattn::cuda {

// A tensor of one row may have any stride. The absent rows after it are never read, but cp.async
// still needs addresses for them that are multiples of 16.
LINATTN_DEVICE Rows with_aligned_stride(Rows rows) {
  rows.row_stride &= -16;
  return rows;
}

// A row of one head that moves kStep rows at a time, so that a loop only adds to its address. It
// starts at a row of the first chunk.
template <class T, int kStep>
class RowCursor {
 public:
  template <int kChunk>
  LINATTN_DEVICE RowCursor(const Rows& rows, std::int64_t batch, int head,
                           const TokenChunk<kChunk>& first, int row, int column = 0)
      : address_(rows.at(batch, head, first.token(row)) + column * sizeof(T)),
        step_(kStep * first.direction * rows.row_stride) {}

  // Returns the present address, which need not lie in the tensor, and moves on.
  LINATTN_DEVICE T* next() {
    T* present = reinterpret_cast<T*>(address_);
    address_ += step_;
    return present;
  }

 private:
  std::byte* address_;
  std::int64_t step_;
};

// This thread's vectors of one head, whose `width` is a multiple of 8. S is a ChunkShape. Each call
// takes the next chunk, and is told how many tokens that has.
template <DType kDType, class S>
class GlobalVectors {
 public:
  using Vector = Halves<kDType>;
  using Vectors = Vector[S::kTokenTiles];
  using Tokens = TokenChunk<S::kChunk>;

  LINATTN_DEVICE GlobalVectors(const Rows& rows, std::int64_t batch, int head, int width,
                               const Tokens& first)
      : width_(width),
        cursor_(with_aligned_stride(rows), batch, head, first, S::vector_row(0),
                S::vector_column() / kPerLane) {}

  LINATTN_DEVICE bool has(int size, int tile) const {
    return S::vector_column() < width_ && S::vector_row(0) < size - tile * kTile;
  }

  // Starts the copy. What lies beyond the chunk's tokens or the head's width becomes zero.
  LINATTN_DEVICE void fetch(int size, HalfChunk<kDType, S>& to) {
    for_each_vector([&](int tile, const Vector* from) {
      ptx::copy_async(&to.vector(tile), from, has(size, tile));
    });
  }

  LINATTN_DEVICE void load(int size, Vectors& to) {
    for_each_vector(
        [&](int tile, const Vector* from) { to[tile] = has(size, tile) ? *from : Vector{}; });
  }

  LINATTN_DEVICE void store(int size, const Vectors& from) {
    for_each_vector([&](int tile, Vector* to) {
      if (has(size, tile)) *to = from[tile];
    });
  }

 private:
  template <class Visit>
  LINATTN_DEVICE void for_each_vector(Visit visit) {
    S::for_each_tile([&](int tile) { visit(tile, cursor_.next()); });
  }

  int width_;
  RowCursor<Vector, kTile> cursor_;
};

}  // namespace linattn::cuda
