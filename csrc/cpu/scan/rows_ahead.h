// Prefetches the next chunk while the columns work on this one. A band's rows are too short and too
// far apart for the processor to foresee.
#pragma once

#include "cpu/scan/kernels.h"
#include "cpu/tiles/simd.h"
#include "cpu/tiles/sizes.h"

namespace linattn::cpu::scan::LINATTN_ISA {

class RowsAhead {
 public:
  // The rows that are added next will be spread over this many calls of prefetch_some().
  void clear(int calls) {
    calls_ = calls;
    count_ = 0;
  }

  // At most once for each field.
  void add(const std::byte* first_row, std::int64_t stride, int row_bytes) {
    const int lines = kChunk * ceil_div(row_bytes, kCacheLine);
    tensors_[count_++] = {first_row, stride, row_bytes, 0, lines, ceil_div(lines, calls_)};
  }

  LINATTN_INLINE void prefetch_some() {
    for (int t = 0; t < count_; ++t) {
      Lines next = tensors_[t];
      for (int n = lesser(next.each_call, next.left); n > 0; --n, --next.left) {
        __builtin_prefetch(next.row + next.offset, 0, 2);
        next.offset += kCacheLine;
        if (next.offset < next.row_bytes) continue;
        next.row += next.stride;
        next.offset = 0;
      }
      tensors_[t] = next;
    }
  }

 private:
  struct Lines {
    const std::byte* row;
    std::int64_t stride;
    int row_bytes, offset, left, each_call;
  };

  Lines tensors_[kFields] = {};
  int count_ = 0;
  int calls_ = 1;
};

}  // namespace linattn::cpu::scan::LINATTN_ISA
