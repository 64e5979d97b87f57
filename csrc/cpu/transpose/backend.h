// Transposes an operand whose channels come first. The caller lends it threads.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "cpu/transpose/problem.h"

namespace linattn::cpu::transpose {

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

void copy(const Problem& problem, const Threads& threads,
          const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::transpose
