// The state of one head as a step finds it: in a pool, among a call's results, or in scratch.
#pragma once

#include "cpu/attention/features.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// kv in either layout, or z as one row. Without data it is the empty state.
struct StateMatrix {
  std::byte* data = nullptr;
  std::int64_t stride = 0;  // in bytes
  DType dtype = DType::kFloat32;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }
  LINATTN_INLINE bool is_half() const { return size_of(dtype) == 2; }

  template <class Stored = std::byte>
  LINATTN_INLINE Stored* row(int r) const {
    return reinterpret_cast<Stored*>(data + r * stride);
  }
};

struct StateShape {
  int rows = 0;
  int width = 0;

  LINATTN_INLINE static StateShape of_kv(const Problem& problem) {
    if (problem.values_first) return {problem.value_dim, problem.key_dim};
    return {problem.key_dim, problem.value_dim};
  }
};

template <class T, class From, class To>
LINATTN_INLINE void convert_row(const From* from, To* to, int width) {
  int c = 0;
  for (; c + kLanes<T> <= width; c += kLanes<T>) store(to + c, load(from + c));
  if (c < width) store_some<T>(to + c, load_some<T>(from + c, width - c), width - c);
}

// Copies a state, which may be the empty one. If the dtypes differ, one of them is T's.
template <class T>
__attribute__((noinline)) void copy_state(StateMatrix from, StateMatrix to, StateShape shape) {
  if (from.data == to.data) return;
  const auto is_dense = [&](const StateMatrix& state) {
    return !state || state.stride == std::int64_t{shape.width} * size_of(state.dtype);
  };
  if (is_dense(from) && is_dense(to)) shape = {1, shape.rows * shape.width};
  const std::size_t bytes = std::size_t(shape.width) * size_of(to.dtype);
  for (int r = 0; r < shape.rows; ++r) {
    if (!from) {
      std::memset(to.row(r), 0, bytes);
    } else if (from.dtype == to.dtype) {
      std::memcpy(to.row(r), from.row(r), bytes);
    } else {
      with_storage<T>(to.is_half() ? to.dtype : from.dtype, [&]<class Half>() LINATTN_LAMBDA {
        to.is_half() ? convert_row<T>(from.row<T>(r), to.row<Half>(r), shape.width)
                     : convert_row<T>(from.row<Half>(r), to.row<T>(r), shape.width);
      });
    }
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
