// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "conv/walk.h"
#include "cpu/queue.h"

namespace linattn::cpu::conv {

using namespace linattn::conv;

// A task is one walk on a band of channels. On Zen 4, both half and twice this width are slower.
inline constexpr int kBand = 512;

// Kernels::step takes the short sequences of an interleaved step, on a multiple of kStepChannels
// channels.
inline constexpr int kStepChannels = 16;
inline constexpr int kStepBand = 1024;  // a task is one sequence's step on this many channels

inline constexpr int kMostSteps = 8;  // tokens

// Whether Kernels::step runs this sequence, in a problem that fits it.
LINATTN_INLINE bool is_stepped(const PoolRows& rows) {
  return rows.is_skipped || rows.tokens <= kMostSteps;
}

struct Kernels {
  // Each is one worker: it takes tasks until none is left. With `after_steps`, convolve() passes
  // over the sequences that step() has run.
  void (*convolve)(const Problem& problem, const Pass& pass, bool after_steps, Queue& queue);
  void (*step)(const Problem& problem, Queue& queue);
};

}  // namespace linattn::cpu::conv
