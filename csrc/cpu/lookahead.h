#pragma once

#include "cpu/matrix.h"

namespace linattn::cpu::LINATTN_ISA {

// Prefetches the next chunk a row at a time, between the tiles of this one. A chunk is read in one
// burst, which would otherwise wait for memory while the multipliers idle.
class Lookahead {
 public:
  void clear() { count_ = next_ = 0; }

  void add(const std::byte* first_row, std::int64_t stride, int rows, int row_bytes) {
    for (int r = 0; r < rows; ++r) rows_[count_++] = {first_row + r * stride, row_bytes};
  }

  LINATTN_INLINE void advance() {
    if (next_ == count_) return;
    const Row row = rows_[next_++];
    for (int at = 0; at < row.bytes; at += kCacheLine) __builtin_prefetch(row.data + at, 0, 2);
  }

 private:
  struct Row {
    const std::byte* data;
    int bytes;
  };
  static constexpr int kMaxTensors = 8;

  Row rows_[kMaxTensors * kChunk] = {};
  int count_ = 0;
  int next_ = 0;
};

}  // namespace linattn::cpu::LINATTN_ISA
