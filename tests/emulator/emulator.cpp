#include "emulator.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>

#include "fiber.h"

namespace linattn::emulator {

Settings settings;
std::uint64_t launch_count = 0;
Thread* thread = nullptr;
Dimension blockIdx, blockDim, gridDim;
std::span<std::byte> shared;

namespace {

constexpr int kMaxWarps = 32;
constexpr int kExit = -1;

// What a thread has stopped at: a warp-wide instruction, else a barrier's line or kExit.
struct Stop {
  Model model = nullptr;
  int line = 0;

  bool operator==(const Stop&) const = default;
};

void run_thread();

struct Lane : Thread {
  Fiber fiber{run_thread};
  Fiber* next = nullptr;  // the next lane of the warp, or the scheduler
  Thread* next_thread = nullptr;
  bool runs_first = false;
};

struct EmulatedWarp {
  std::array<Lane, kLanes> lanes;
  Warp registers = {};
};

std::array<std::unique_ptr<EmulatedWarp>, kMaxWarps> warps;
const std::function<void()>* running_kernel = nullptr;

// Addresses for ThreadSanitizer. Barriers alternate, since a warp may reach the next one before
// another has left this one.
char block_start, block_end, barriers[2];
int barrier_count = 0;

Stop warp_stop;  // of the running warp's first lane, which the others must reach as well

unsigned in_order(unsigned i, unsigned count) { return settings.reverse ? count - 1 - i : i; }

void stop_at(Stop stop) {
  Lane& self = *static_cast<Lane*>(thread);
  if (self.runs_first) warp_stop = stop;
  if (stop != warp_stop) fail("a warp diverged at a barrier or a warp-wide instruction");
  thread = self.next_thread;
  self.fiber.switch_to(*self.next);
}

void run_thread() {
  Fiber::entered();
  for (;;) {
    acquire(&block_start);
    (*running_kernel)();
    if (thread->copy_count != 0) fail("a thread ended with a cp.async in flight");
    release(&block_end);
    stop_at({nullptr, kExit});
  }
}

void chain_lanes(EmulatedWarp& warp, unsigned first_thread, Fiber& scheduler) {
  for (unsigned i = 0; i < kLanes; ++i) {
    const unsigned lane = in_order(i, kLanes);
    Lane* following = i + 1 < kLanes ? &warp.lanes[in_order(i + 1, kLanes)] : nullptr;
    Lane& self = warp.lanes[lane];
    self.index = first_thread + lane;
    self.registers = &warp.registers[lane];
    self.stack = self.fiber.stack();
    self.next = following != nullptr ? &following->fiber : &scheduler;
    self.next_thread = following;
    self.runs_first = i == 0;
  }
}

// Returns the barrier or the exit that it reached.
int run_warp(EmulatedWarp& warp, Fiber& scheduler) {
  Lane& first = warp.lanes[in_order(0, kLanes)];
  for (;;) {
    thread = &first;
    scheduler.switch_to(first.fiber);
    if (warp_stop.model == nullptr) return warp_stop.line;
    if (const char* fault = warp_stop.model(warp.registers)) fail(fault);
  }
}

void run_block(unsigned warp_count, Fiber& scheduler) {
  release(&block_start);
  for (int line = 0; line != kExit; ++barrier_count) {
    line = run_warp(*warps[in_order(0, warp_count)], scheduler);
    for (unsigned w = 1; w < warp_count; ++w) {
      if (run_warp(*warps[in_order(w, warp_count)], scheduler) != line)
        fail("warps diverged at a barrier");
    }
  }
  acquire(&block_end);
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes,
              const std::function<void()>& kernel) {
  static std::mutex one_grid_at_a_time;
  const std::scoped_lock lock(one_grid_at_a_time);
  if (threads % kLanes != 0) fail("only whole warps are emulated");
  Fiber scheduler;
  for (unsigned w = 0; w < threads / kLanes; ++w) {
    if (!warps[w]) warps[w] = std::make_unique<EmulatedWarp>();
    chain_lanes(*warps[w], w * kLanes, scheduler);
  }
  ++launch_count;
  running_kernel = &kernel;
  constexpr std::align_val_t kAlignment{128};
  gridDim.x = blocks;
  blockDim.x = threads;
  shared = {static_cast<std::byte*>(::operator new(shared_bytes, kAlignment)), shared_bytes};
  const unsigned running = std::min(blocks, settings.last_blocks);
  for (unsigned b = 0; b < running; ++b) {
    blockIdx.x = blocks - running + in_order(b, running);
    std::memset(shared.data(), 0xff, shared_bytes);
    run_block(threads / kLanes, scheduler);
  }
  ::operator delete(shared.data(), kAlignment);
}

void wait_for_block(int line) {
  char* barrier = &barriers[barrier_count % 2];
  release(barrier);
  stop_at({nullptr, line});
  acquire(barrier);
}

void execute_with_warp(Model model) { stop_at({model, 0}); }

void fail(const char* fault) {
  std::fprintf(stderr, "CUDA emulator: %s, in block %u\n", fault, blockIdx.x);
  std::abort();
}

}  // namespace linattn::emulator
