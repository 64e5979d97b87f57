// What kernels.cpp offers, once for each instruction set.
#pragma once

#include <cstdint>

#include "core/route.h"

namespace linattn::cpu {

inline constexpr int kChunk = 16;  // tokens; work inside a chunk grows with its square

// Hands each of the indices below a count to one of the workers that ask.
class Queue;
bool take(Queue& queue, std::int64_t& index);

// Each function is one worker: it takes tasks until none is left.
struct Kernels {
  void (*pass)(Pass pass, const Problem& problem, const Plan& plan, Queue& queue);
  void (*step)(const Problem& problem, Queue& queue);
};

}  // namespace linattn::cpu
