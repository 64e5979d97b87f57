#pragma once

#include "cpu/matrix.h"

namespace linattn::cpu::LINATTN_ISA {

// Prefetches the next chunk a row at a time, between the tiles of this one. A chunk is read in one
// burst, which would otherwise wait for memory while the multipliers idle.
class Lookahead {
 public:
  void clear() { count_ = next_ = 0; }

  void add(const std::byte* first_row, std::int64_t stride, int rows, int row_bytes) {
    tensors_[count_++] = {first_row, stride, rows, row_bytes};
  }

  LINATTN_INLINE void advance() {
    if (next_ == count_) return;
    Remaining& tensor = tensors_[next_];
    for (int at = 0; at < tensor.row_bytes; at += kCacheLine) {
      __builtin_prefetch(tensor.row + at, 0, 2);
    }
    if (--tensor.rows == 0) {
      ++next_;
    } else {
      tensor.row += tensor.stride;
    }
  }

 private:
  struct Remaining {
    const std::byte* row;
    std::int64_t stride;
    int rows;
    int row_bytes;
  };
  static constexpr int kMaxTensors = 12;

  Remaining tensors_[kMaxTensors] = {};
  int count_ = 0;
  int next_ = 0;
};

}  // namespace linattn::cpu::LINATTN_ISA
