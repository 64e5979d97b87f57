// The CUDA back end on the emulator, as the contracts take it.
#pragma once

#include "contract.h"
#include "emulator.h"

namespace linattn::test {

Backend emulated(const char* name, emulator::Settings card);

// Its forward calls save nothing, so its backward calls sweep forward again.
Backend recomputing(Backend backend);

}  // namespace linattn::test
