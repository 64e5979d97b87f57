// Runs CUDA kernels on the host, a fiber for each thread and one block at a time.
//
// From each barrier on, the first warp that is not waiting runs alone to its next one. So a missing
// barrier shows as a wrong result in one of the two orders of warps.
//
// Misuse ends the process with a message. This part is built without
// sanitizers; the kernels and the headers in include/, which touch their memory, are built with.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>

#include "barriers.h"
#include "models.h"

namespace linattn::emulator {

struct Settings {
  bool reverse = false;  // the order of blocks, warps and lanes
  int multiprocessors = 132;
  int shared_bytes = 227 << 10;
  int compute_major = 9;
  // Of each grid only this many last blocks run, for grids too large to emulate.
  unsigned last_blocks = std::numeric_limits<unsigned>::max();
};

extern Settings settings;

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int group;
};

struct Thread {
  unsigned index = 0;
  Registers* registers = nullptr;
  std::array<Copy, 64> copies = {};  // cp.async that have not landed
  int copy_count = 0;
  int open_group = 0;
  std::span<const std::byte> stack;
};

struct Dimension {
  Dimension(unsigned size = 1) : x(size) {}
  unsigned x;
};

extern std::uint64_t launch_count;  // includes the running launch

// Those that are running.
extern Thread* thread;  // null in host code
extern Dimension blockIdx, blockDim, gridDim;
extern std::span<std::byte> shared;  // starts as NaN

void run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes,
              const std::function<void()>& kernel);

// For the running thread.
void reach_barrier(const Arrival& arrival);
void wait_for_warp();
void execute_with_warp(Model model);
[[noreturn]] void fail(const char* fault);

}  // namespace linattn::emulator
