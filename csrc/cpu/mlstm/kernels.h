// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "cpu/queue.h"
#include "mlstm/problem.h"

namespace linattn::cpu::mlstm {

using namespace linattn::mlstm;

// Each is one worker: it takes tasks until none is left.
struct Kernels {
  void (*gates)(const GatesProblem& problem, Queue& queue);
  void (*divisors)(const DivisorProblem& problem, Queue& queue);
};

}  // namespace linattn::cpu::mlstm
