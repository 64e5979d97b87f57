// Matrices in a block's scratch memory, and their products on ordinary multiply-adds.
#pragma once

#include "cuda/tiles/padding.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda {

template <class T>
struct Matrix {
  T* data;
  int stride;

  LINATTN_DEVICE T* operator[](int row) const { return data + row * stride; }
  LINATTN_DEVICE T operator()(int row, int column) const { return (*this)[row][column]; }
};

// The dot product of two rows, by a whole warp.
template <class T>
LINATTN_DEVICE T warp_dot(const T* a, const T* b, int width) {
  T sum = 0;
  for (int c = lane(); c < width; c += kWarp) sum += a[c] * b[c];
  return sum_lanes(sum);
}

// The whole block calls finish(row, column, sum_i left(row, i) right(i, column)) on each element.
// A thread's kRows x kColumns elements are spread out, so that neighbours read neighbours.
template <int kRows, int kColumns, class Left, class Right, class Finish>
LINATTN_DEVICE void block_product(int rows, int columns, int inner, Left left, Right right,
                                  Finish finish) {
  using T = decltype(left(0, 0));
  const int down = rows / kRows;
  const int across = columns / kColumns;
  for (int index = thread_index(); index < down * across; index += thread_count()) {
    const int row = index / across;
    const int column = index % across;
    T sums[kRows][kColumns] = {};
#pragma unroll 4
    for (int i = 0; i < inner; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c)
          sums[r][c] += left(row + r * down, i) * right(i, column + c * across);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) finish(row + r * down, column + c * across, sums[r][c]);
    }
  }
}

}  // namespace linattn::cuda
