// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "base/portability.h"
#include "base/sequences.h"
#include "cpu/queue.h"
#include "cpu/transpose/problem.h"

namespace linattn::cpu::transpose {

// Cuts the rows or the columns into blocks. The last block also takes the remainder.
struct Blocks {
  static constexpr std::int64_t kLength = 128;

  std::int64_t size;

  LINATTN_INLINE std::int64_t count() const { return greater<std::int64_t>(1, size / kLength); }
  LINATTN_INLINE Range operator[](std::int64_t i) const {
    return {i * kLength, i + 1 == count() ? size : (i + 1) * kLength};
  }
};

struct Kernels {
  // One worker. A task is a block of rows and a block of columns of one matrix.
  void (*copy)(const Problem& problem, Queue& queue);
};

}  // namespace linattn::cpu::transpose
