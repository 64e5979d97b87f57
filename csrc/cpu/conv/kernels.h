// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "conv/walk.h"
#include "cpu/queue.h"

namespace linattn::cpu::conv {

using namespace linattn::conv;

// A task is one walk on a band of channels. Narrower bands read memory in runs that are too short,
// and wider ones crowd the first-level cache.
inline constexpr int kBand = 512;

struct Kernels {
  // One worker: it takes tasks until none is left.
  void (*convolve)(const Problem& problem, const Split& split, Queue& queue);
};

}  // namespace linattn::cpu::conv
