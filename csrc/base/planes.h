// A few numbers for each channel: a state, or a weight.
#pragma once

#include <cstddef>

#include "base/dtype.h"

namespace linattn {

// A [rows, C, planes] tensor with any strides, in bytes. A weight has one row.
struct Planes {
  std::byte* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t channel_stride = 0;
  std::int64_t plane_stride = 0;
  DType dtype = DType::kFloat32;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }

  LINATTN_INLINE std::byte* at(std::int64_t row, std::int64_t channel, int plane) const {
    return data + row * row_stride + channel * channel_stride + plane * plane_stride;
  }
};

}  // namespace linattn
