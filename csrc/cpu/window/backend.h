// The window's softmax part on the CPU. It knows nothing of torch: the caller lends it threads.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "window/gather.h"

namespace linattn::cpu::window {

using namespace linattn::window;

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

void run(const Problem& problem, Pass pass, const Threads& threads,
         const Kernels& kernels = kernels_for(default_isa()));

void run(const Gather& gather, const Threads& threads,
         const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::window
