// Slots of shared memory that a block fills ahead of their use, with cp.async.
#pragma once

#include "cuda/tiles/warp.cuh"

namespace linattn::cuda {

// The whole block calls each member. A `fetch` takes a slot, and starts any copies into it.
template <int kSlotBytes, int kSlots>
class Ring {
 public:
  static constexpr int kBytes = kSlots * kSlotBytes;
  static constexpr int kAhead = kSlots - 1;

  LINATTN_DEVICE explicit Ring(std::byte* memory) : memory_(memory) {}

  // For each of the first kAhead pieces.
  template <class Fetch>
  LINATTN_DEVICE void prime(int piece, Fetch fetch) const {
    fetch(memory_ + piece * kSlotBytes);
    ptx::commit_copies();
  }

  // Waits for the next piece, which stays until the next call, and fetches the one kAhead after it.
  // It is a barrier. Before that, `convert` may change what this thread has copied into the slot.
  template <class Fetch, class Convert>
  LINATTN_DEVICE const std::byte* next(Fetch fetch, Convert convert) {
    const int used = current_;
    current_ = used == kAhead * kSlotBytes ? 0 : used + kSlotBytes;
    ptx::wait_for_copies<kAhead - 1>();
    convert(memory_ + current_);
    __syncthreads();
    fetch(memory_ + used);
    ptx::commit_copies();
    return memory_ + current_;
  }

  template <class Fetch>
  LINATTN_DEVICE const std::byte* next(Fetch fetch) {
    return next(fetch, [](std::byte* /*slot*/) {});
  }

 private:
  std::byte* memory_;
  int current_ = kAhead * kSlotBytes;
};

}  // namespace linattn::cuda
