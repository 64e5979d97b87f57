// Prefetching that is spread over the steps of a product.
#pragma once

#include "cpu/tiles/matrix.h"

namespace linattn::cpu::LINATTN_ISA {

// The next chunk's cache lines, which the products of this one prefetch between their steps. A
// chunk is read in one burst, which would otherwise wait for memory while the multipliers idle.
// Even 16 prefetches in a row stall them.
class Lookahead {
 public:
  // For 16 steps of a tile: more for wide tiles, of which a chunk has fewer.
  static constexpr int kRunLines = kRegisters / 8 * kVectorBytes / 16;

  static constexpr int kMaxTensors = 12;

  struct Run {
    const std::byte* line;
    std::int64_t stride;

    LINATTN_INLINE void prefetch_one() {
      __builtin_prefetch(line, 0, 2);
      line += stride;
    }
  };

  void clear() { count_ = next_ = done_ = 0; }

  // A chunk's rows. Dense ones go in order, and others a column of lines at a time. A prefetch is
  // only a hint, so tensors beyond kMaxTensors go without.
  void add(const std::byte* first_row, std::int64_t stride, int row_bytes) {
    if (count_ == kMaxTensors) return;
    const bool dense = stride == row_bytes;
    tensors_[count_++] = {{first_row, dense ? kCacheLine : stride},
                          dense ? kChunk * kCacheLine : kCacheLine,
                          kChunk * ceil_div(row_bytes, kCacheLine)};
  }

  LINATTN_INLINE Run next() {
    if (next_ == count_) return {reinterpret_cast<const std::byte*>(this), 0};
    const Lines& tensor = tensors_[next_];
    Run run = tensor.first;
    run.line += done_ / kChunk * tensor.column_stride + done_ % kChunk * run.stride;
    done_ += kRunLines;
    if (done_ == tensor.count) {
      ++next_;
      done_ = 0;
    }
    return run;
  }

 private:
  struct Lines {
    Run first;
    int column_stride;
    int count;
  };

  Lines tensors_[kMaxTensors] = {};
  int count_ = 0;
  int next_ = 0;
  int done_ = 0;  // lines of the next tensor
};

}  // namespace linattn::cpu::LINATTN_ISA
