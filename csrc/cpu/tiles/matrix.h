// The scratch matrices that a worker computes on.
#pragma once

#include <cstddef>

#include "cpu/tiles/simd.h"
#include "cpu/tiles/sizes.h"

namespace linattn::cpu::LINATTN_ISA {

// Sizes are padded with zeros to a multiple of this, so that no product has a ragged edge.
inline constexpr int kPad = 16;
LINATTN_INLINE int padded(int size) { return round_up(size, kPad); }

// A row-major matrix that something else owns.
template <class T>
struct View {
  T* data;
  std::int64_t stride;

  LINATTN_INLINE T* operator[](int row) const { return data + row * stride; }
  LINATTN_INLINE T operator()(int row, int column) const { return (*this)[row][column]; }
};

// The same memory, read as its transpose.
template <class T>
struct Transposed {
  View<T> of;

  LINATTN_INLINE T operator()(int row, int column) const { return of(column, row); }
};

// `rows` and `columns` are those of `from`, and padded.
template <class T>
void transpose_into(View<T> from, int rows, int columns, View<T> to) {
  for (int c = 0; c < columns; c += kLanes<T>) {
    for (int r = 0; r < rows; r += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      LINATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) square[i] = load(from[r + i] + c);
      transpose<T>(square);
      LINATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) store(to[c + i] + r, square[i]);
    }
  }
}

// Starts as zeros. Rows are an odd number of cache lines apart, so that a column of a large matrix
// spreads over all cache sets.
template <class T>
class Matrix : public View<T> {
 public:
  Matrix(int row_count, int column_count)
      : rows(row_count), width(column_count), columns(padded(column_count)) {
    constexpr int kLine = kCacheLine / sizeof(T);
    this->stride = columns | kLine;
    // Aligned by hand, since an aligned allocation takes a tenth of a tiny call's time.
    memory_ = static_cast<std::byte*>(::operator new(bytes() + kCacheLine));
    this->data =
        reinterpret_cast<T*>(memory_ + -reinterpret_cast<std::uintptr_t>(memory_) % kCacheLine);
    clear();
  }
  ~Matrix() { ::operator delete(memory_); }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  void clear() { std::memset(this->data, 0, bytes()); }
  void clear_row(int row) { std::memset((*this)[row], 0, columns * sizeof(T)); }

  // Becomes the transpose of `from`, whose rows are padded too.
  void transpose_from(const Matrix& from) { transpose_into<T>(from, columns, rows, *this); }

  const int rows;
  const int width;
  const int columns;  // the width, padded

 private:
  std::size_t bytes() const { return rows * this->stride * sizeof(T); }

  std::byte* memory_;
};

// Both rows are padded with zeros to whole vectors.
template <class T>
LINATTN_INLINE T dot(const T* a, const T* b, int width) {
  Vec<T> sum{};
  for (int c = 0; c < width; c += kLanes<T>) sum += load(a + c) * load(b + c);
  return sum_lanes<T>(sum);
}

// dots[i] = a[i] . b[i ^ flipped] for the rows of a chunk.
template <class T>
void dot_rows(View<T> a, View<T> b, int width, T* dots, int flipped = 0) {
  for (int first = 0; first < kChunk; first += kLanes<T>) {
    Vec<T> sums[kLanes<T>] = {};
    for (int c = 0; c < width; c += kLanes<T>) {
      LINATTN_UNROLL
      for (int i = 0; i < kLanes<T>; ++i)
        sums[i] += load(a[first + i] + c) * load(b[(first + i) ^ flipped] + c);
    }
    transpose<T>(sums);
    LINATTN_UNROLL
    for (int i = 1; i < kLanes<T>; ++i) sums[0] += sums[i];
    store(dots + first, sums[0]);
  }
}

// to[i] += factors[i] * from[i] for the rows of a chunk.
template <class T>
void add_rows(View<T> to, const T* factors, View<T> from, int width) {
  for (int i = 0; i < kChunk; ++i) {
    const T factor = factors[i];
    for (int c = 0; c < width; c += kLanes<T>)
      store(to[i] + c, load(to[i] + c) + load(from[i] + c) * factor);
  }
}

// A chunk with a row per token, and the same with a column per token.
template <class T>
struct TokenRows : Matrix<T> {
  explicit TokenRows(int width) : Matrix<T>(kChunk, width) {}
};
template <class T>
struct TokenColumns : Matrix<T> {
  explicit TokenColumns(int width) : Matrix<T>(padded(width), kChunk) {}
};

}  // namespace linattn::cpu::LINATTN_ISA
