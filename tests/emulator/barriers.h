// The 16 barriers of a block, and which of its warps may run.
#pragma once

#include <array>
#include <bitset>

namespace linattn::emulator {

inline constexpr int kMaxWarps = 32;
inline constexpr int kBarriers = 16;

// A warp's visit to a barrier. Barrier 0 is __syncthreads(), whose visits must share a line.
struct Arrival {
  int id = 0;
  unsigned warps = 0;  // how many open the barrier
  bool waits = false;
  int line = 0;

  bool operator==(const Arrival&) const = default;
};

class Barriers {
 public:
  // Counts the warp at the barrier, and opens the barrier if that fills it.
  void arrive(unsigned warp, const Arrival& arrival);
  bool holds(unsigned warp) const { return waiting_[warp]; }
  unsigned openings(int id) const { return barriers_[id].openings; }
  // Fails unless every barrier is empty. Call it when no warp can run.
  void check_empty() const;

 private:
  using Warps = std::bitset<kMaxWarps>;
  // For each warp, how many of its arrivals are certain to have happened, in any order of warps.
  using Clock = std::array<unsigned, kMaxWarps>;

  struct Barrier {
    Warps arrived;
    Arrival first;
    Clock arrivals = {};
    Clock last_opening = {};
    unsigned openings = 0;
  };

  void open(Barrier& barrier);

  std::array<Barrier, kBarriers> barriers_;
  std::array<Clock, kMaxWarps> clocks_ = {};
  Warps waiting_;
  std::array<int, kMaxWarps> waits_at_ = {};
};

}  // namespace linattn::emulator
