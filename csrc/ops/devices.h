// What each kind of device lends to an operator's kernels.
#pragma once

#include "cpu/threads.h"

namespace linattn::ops {

struct Cpu {
  cpu::Threads threads;
};

// torch's own pool, or the calling thread alone inside one of its parallel regions.
cpu::Threads torch_threads();

struct Cuda {
  void* stream;  // a cudaStream_t of the current device
};

}  // namespace linattn::ops
