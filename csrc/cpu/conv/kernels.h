// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "conv/walk.h"
#include "cpu/queue.h"

namespace linattn::cpu::conv {

using namespace linattn::conv;

// A task is one walk on a band of channels. The backward pass's rows of a band fit the first-level
// cache.
inline constexpr int kBand = 256;

struct Kernels {
  // One worker: it takes tasks until none is left.
  void (*convolve)(const Problem& problem, const Split& split, Queue& queue);
};

}  // namespace linattn::cpu::conv
