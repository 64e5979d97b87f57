// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "cpu/queue.h"
#include "scan/plan.h"

namespace linattn::cpu::scan {

using namespace linattn::scan;

inline constexpr int kWidestBand = 1024;

struct Kernels {
  // One worker: it takes tasks until none is left. A carry has one for each band and sequence, and
  // the other passes one for each band and walk. `checkpoints` are the worker's own.
  void (*run)(const Problem& problem, const Plan& plan, Pass pass, std::byte* checkpoints,
              Queue& queue);
};

}  // namespace linattn::cpu::scan
