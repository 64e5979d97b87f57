// Strided views of the caller's tensors. One whose data is null stands for an absent tensor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portability.h"

namespace linattn {

// A [batch, head, row, column] tensor whose columns are adjacent. Strides are in bytes.
// It is indexed by output head: `sharing` neighbouring output heads see the same head of it.
struct Rows {
  std::byte* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  int sharing = 1;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T = std::byte>
  LINATTN_INLINE T* at(std::int64_t batch, int head, std::int64_t row = 0) const {
    return reinterpret_cast<T*>(data + batch * batch_stride + head / sharing * head_stride +
                                row * row_stride);
  }

  // Whether `head` is the one that acts for all that share its data.
  LINATTN_INLINE bool owned_by(int head) const { return data != nullptr && head % sharing == 0; }
};

// A linear state: kv is [N, H, K, V] and z is [N, H, 1, K], in the state dtype.
struct StateRows {
  Rows kv;
  Rows z;
};

// The key padding mask, [B, T].
struct Mask {
  const bool* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t token_stride = 0;

  LINATTN_INLINE bool ignores(std::int64_t batch, std::int64_t token) const {
    return data != nullptr && data[batch * batch_stride + token * token_stride];
  }
};

// A vector of int32 or int64, such as cu_seqlens.
struct Integers {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool is_64_bit = false;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }

  LINATTN_INLINE std::int64_t operator[](std::int64_t i) const {
    return is_64_bit ? static_cast<const std::int64_t*>(data)[i * stride]
                     : static_cast<const std::int32_t*>(data)[i * stride];
  }
};

}  // namespace linattn
