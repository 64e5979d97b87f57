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

// What a thread has stopped at: a warp-wide instruction, else a barrier, else the kernel's end.
struct Stop {
  Model model = nullptr;
  const Arrival* arrival = nullptr;

  bool operator==(const Stop& other) const {
    if (arrival != nullptr && other.arrival != nullptr) return *arrival == *other.arrival;
    return model == other.model && arrival == other.arrival;
  }
};

void run_thread();

struct Lane : Thread {
  Fiber fiber{run_thread};
  Fiber* next = nullptr;  // the next lane of the warp, or the scheduler
  Thread* next_thread = nullptr;
  bool runs_first = false;
  unsigned warp_waits = 0;
};

struct EmulatedWarp {
  std::array<Lane, kLanes> lanes;
  Warp registers = {};
};

std::array<std::unique_ptr<EmulatedWarp>, kMaxWarps> warps;
const std::function<void()>* running_kernel = nullptr;

Barriers barriers;  // of the running block

// Addresses for ThreadSanitizer. The uses of a barrier take them in turn, since one thread may
// reach the next use before another has left this one.
constexpr int kTurns = 8;
char block_start, block_end, at_barrier[kBarriers][kTurns], in_warp[kMaxWarps][kTurns];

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
    stop_at({});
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

// Returns the barrier that the warp reached, or null at the kernel's end.
const Arrival* run_warp(EmulatedWarp& warp, Fiber& scheduler) {
  Lane& first = warp.lanes[in_order(0, kLanes)];
  for (;;) {
    thread = &first;
    scheduler.switch_to(first.fiber);
    if (warp_stop.model == nullptr) return warp_stop.arrival;
    if (const char* fault = warp_stop.model(warp.registers)) fail(fault);
  }
}

void run_block(unsigned warp_count, Fiber& scheduler) {
  release(&block_start);
  barriers = {};
  std::bitset<kMaxWarps> ended;
  for (unsigned i = 0; i < warp_count;) {
    const unsigned w = in_order(i++, warp_count);
    if (ended[w] || barriers.holds(w)) continue;
    if (const Arrival* arrival = run_warp(*warps[w], scheduler)) {
      barriers.arrive(w, *arrival);
      i = 0;
    } else {
      ended[w] = true;
    }
  }
  barriers.check_empty();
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

void reach_barrier(const Arrival& arrival) {
  char* address = &at_barrier[arrival.id][barriers.openings(arrival.id) % kTurns];
  release(address);
  stop_at({.arrival = &arrival});
  if (arrival.waits) acquire(address);
}

void wait_for_warp() {
  Lane& self = *static_cast<Lane*>(thread);
  char* address = &in_warp[self.index / kLanes][self.warp_waits++ % kTurns];
  release(address);
  execute_with_warp([](Warp&) -> const char* { return nullptr; });
  acquire(address);
}

void execute_with_warp(Model model) { stop_at({.model = model}); }

void fail(const char* fault) {
  std::fprintf(stderr, "CUDA emulator: %s, in block %u\n", fault, blockIdx.x);
  std::abort();
}

}  // namespace linattn::emulator
