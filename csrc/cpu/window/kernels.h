// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "cpu/queue.h"
#include "window/gather.h"

namespace linattn::cpu::window {

using namespace linattn::window;

inline constexpr int kBlock = 128;  // tokens that a task owns

// Each is one worker: it takes tasks until none is left.
struct Kernels {
  void (*pass)(const Problem& problem, Pass pass, const Tasks& tasks, Queue& queue);
  // kOutput or kStep on one token. A task is a key head of a sequence.
  void (*one_token)(const Problem& problem, Pass pass, Queue& queue);
  void (*gather)(const Gather& gather, const Blocks& blocks, Queue& queue);
};

}  // namespace linattn::cpu::window
