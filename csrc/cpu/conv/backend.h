// The short convolution on the CPU. It knows nothing of torch: the caller lends it threads.
#pragma once

#include "conv/problem.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace linattn::cpu::conv {

using namespace linattn::conv;

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

// The first size of Gradients::shares.
std::int64_t share_count(const Problem& problem);

// A forward call, a step or a backward call.
void convolve(const Problem& problem, const Threads& threads,
              const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::conv
