// The CUDA back end on the emulator, as the contracts take it.
#pragma once

#include "contract.h"
#include "emulator.h"

namespace linattn::test {

Backend emulated(const char* name, emulator::Settings card);

// Its forward calls save nothing, so its backward calls sweep forward again.
Backend recomputing(Backend backend);

struct Cuts {
  int segments;
  int stretches;  // in each
  int block_tiles = 4;
};

// The gated kernels with these cuts, whatever their planner would choose.
Backend cutting(Cuts cuts, bool reverse);

// Inputs under which the first token still counts at the last, so that any wrong carry shows.
Inputs lasting_inputs(const Case& of);

}  // namespace linattn::test
