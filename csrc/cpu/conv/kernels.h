// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "conv/walk.h"
#include "cpu/queue.h"

namespace linattn::cpu::conv {

using namespace linattn::conv;

// A task is one walk on a band of channels. On Zen 4, both half and twice this width are slower.
inline constexpr int kBand = 512;

struct Kernels {
  // One worker: it takes tasks until none is left.
  void (*convolve)(const Problem& problem, const Split& split, Queue& queue);
};

}  // namespace linattn::cpu::conv
