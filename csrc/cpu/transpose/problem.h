// A copy of [batch, heads, rows, columns] from memory in which the rows are adjacent, as the tokens
// of a [B, C, T] tensor are, to contiguous memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace linattn::cpu::transpose {

inline constexpr int kSmallestSide = 32;  // the fewest rows, and columns, that the kernels take

struct Problem {
  int element_bytes = 4;  // 2, 4 or 8
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  const std::byte* from = nullptr;
  std::int64_t batch_stride = 0;  // in bytes, as are the others
  std::int64_t head_stride = 0;
  std::int64_t column_stride = 0;

  std::byte* to = nullptr;
};

}  // namespace linattn::cpu::transpose
