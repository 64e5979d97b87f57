// A linear layer on a few rows, which takes as long as reading its weight. It knows nothing of
// torch: the caller lends it threads.
#pragma once

#include "cpu/isa.h"
#include "cpu/linear/kernels.h"
#include "cpu/threads.h"

namespace linattn::cpu::linear {

const Kernels& kernels_for(Isa isa);

// A row's result has the same bits whatever the other rows and the threads.
void multiply(const Problem& problem, const Threads& threads,
              const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::linear
