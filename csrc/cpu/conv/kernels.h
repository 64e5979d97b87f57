// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "conv/walk.h"
#include "cpu/queue.h"

namespace linattn::cpu::conv {

using namespace linattn::conv;

// A task is one walk on a band of channels. On Zen 4, both half and twice this width are slower.
inline constexpr int kBand = 512;

// Kernels::step takes the steps that models make: those of four taps, whose weight and state are
// contiguous along channels and taps, on a multiple of kStepChannels channels.
inline constexpr int kStepTaps = 4;
inline constexpr int kStepChannels = 16;
inline constexpr int kStepBand = 1024;  // a task is one sequence's step on this many channels

struct Kernels {
  // Each is one worker: it takes tasks until none is left.
  void (*convolve)(const Problem& problem, const Split& split, Queue& queue);
  void (*step)(const Problem& problem, Queue& queue);
};

}  // namespace linattn::cpu::conv
