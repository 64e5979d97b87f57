// The mLSTM's gates and divisor on the CPU. They know nothing of torch: the caller lends threads.
#pragma once

#include "cpu/isa.h"
#include "cpu/threads.h"
#include "mlstm/problem.h"

namespace linattn::cpu::mlstm {

using namespace linattn::mlstm;

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

// A forward or a backward call.
void run(const GatesProblem& problem, const Threads& threads,
         const Kernels& kernels = kernels_for(default_isa()));
void run(const DivisorProblem& problem, const Threads& threads,
         const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::mlstm
