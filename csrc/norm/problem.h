// One call of the gated RMS norm, as the kernels of every back end see it. A row has the channels
// of one token, and a group is those adjacent channels of a row that share a mean.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace linattn::norm {

// The dimensions before the channels, once those that all inputs can step through are merged.
inline constexpr int kRowDims = 3;

struct Row {
  std::int64_t index[kRowDims] = {};
};

// A tensor whose channels are adjacent. Strides are in bytes, and null data means absent.
struct Input {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t strides[kRowDims] = {};

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }

  LINATTN_INLINE const std::byte* at(const Row& row, int channel) const {
    return data + row.index[0] * strides[0] + row.index[1] * strides[1] +
           row.index[2] * strides[2] + std::int64_t{channel} * size_of(dtype);
  }
};

// A contiguous tensor.
struct Output {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }
  LINATTN_INLINE std::byte* at(std::int64_t element) const {
    return data + element * size_of(dtype);
  }
};

struct Gradients {
  Input out;
  Output x, gate, weight;
  // [share_count, C] in the state dtype. Each row is the weight's gradient from some of x's rows.
  Output shares;
};

// Either all tensors are float64, or none is. `out` and its gradient have x's dtype.
struct Problem {
  std::int64_t sizes[kRowDims] = {1, 1, 1};
  int groups = 1;  // in a row
  int group_size = 0;
  double eps = 0;
  bool silu = true;  // or else sigmoid
  bool gate_first = false;
  bool backward = false;

  Input x, gate, weight;
  Output out;
  Gradients grad;

  LINATTN_INLINE int channels() const { return groups * group_size; }
  LINATTN_INLINE std::int64_t rows() const { return sizes[0] * sizes[1] * sizes[2]; }

  LINATTN_INLINE Row row(std::int64_t number) const {
    const std::int64_t outer = number / sizes[2];
    return {{outer / sizes[1], outer % sizes[1], number % sizes[2]}};
  }

  // Moves `row` on by as many rows as lie before `step`, without a division.
  LINATTN_INLINE void advance(Row& row, const Row& step) const {
    bool carries = false;
    for (int d = kRowDims - 1; d >= 0; --d) {
      row.index[d] += step.index[d] + (carries ? 1 : 0);
      carries = d > 0 && row.index[d] >= sizes[d];
      if (carries) row.index[d] -= sizes[d];
    }
  }
};

}  // namespace linattn::norm
