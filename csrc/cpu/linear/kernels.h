// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "base/dtype.h"
#include "cpu/queue.h"

namespace linattn::cpu::linear {

// out = x weightᵀ + bias. All are dense and of one dtype, which is not float64. No size is 0.
struct Problem {
  DType dtype;
  std::int64_t rows, inputs, outputs;
  const void* x;       // [rows, inputs]
  const void* weight;  // [outputs, inputs]
  const void* bias;    // [outputs], or null
  void* out;           // [rows, outputs]
};

// The weight is cut into kStreams parts that are read side by side, since a core fetches several
// streams from memory faster than one. A task is a band of up to kBand outputs of each part.
inline constexpr int kStreams = 4;
inline constexpr int kBand = 16;

LINATTN_INLINE std::int64_t outputs_per_stream(const Problem& problem) {
  return ceil_div<std::int64_t>(problem.outputs, kStreams);
}

struct Kernels {
  // One worker: it takes tasks until none is left.
  void (*multiply)(const Problem& problem, int band, Queue& queue);
};

}  // namespace linattn::cpu::linear
