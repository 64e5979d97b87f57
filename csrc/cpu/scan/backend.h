// The diagonal scans on the CPU. They know nothing of torch: the caller lends them threads.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "scan/plan.h"

namespace linattn::cpu::scan {

using namespace linattn::scan;

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

Plan plan_for(const Problem& problem, int threads);

// A forward call, a step or a backward call, with the memory that its plan asks for.
void run(const Problem& problem, const Plan& plan, const Threads& threads,
         const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::scan
