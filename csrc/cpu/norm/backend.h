// The gated RMS norm on the CPU. It knows nothing of torch: the caller lends it threads.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "norm/problem.h"

namespace linattn::cpu::norm {

using namespace linattn::norm;

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

// The first size of Gradients::shares.
std::int64_t share_count(const Problem& problem);

// A forward or a backward call. The caller sums the shares of the weight's gradient.
void normalize(const Problem& problem, const Threads& threads,
               const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::norm
