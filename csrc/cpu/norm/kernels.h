// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "cpu/queue.h"
#include "norm/problem.h"

namespace linattn::cpu::norm {

using namespace linattn::norm;

struct Kernels {
  // One worker: it takes tasks until none is left.
  void (*normalize)(const Problem& problem, std::int64_t rows_per_task, Queue& queue);
};

}  // namespace linattn::cpu::norm
