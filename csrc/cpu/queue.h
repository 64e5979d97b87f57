// A worker's side of share_tasks() in threads.h. The kernels of every instruction set include it,
// so it defines nothing.
#pragma once

#include <cstdint>

namespace linattn::cpu {

// Hands each of the indices below a count to one of the workers that ask.
class Queue;
bool take(Queue& queue, std::int64_t& index);

}  // namespace linattn::cpu
