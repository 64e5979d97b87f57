#include "barriers.h"

#include <algorithm>
#include <functional>
#include <string>

#include "emulator.h"

namespace linattn::emulator {
namespace {

std::string describe(const Arrival& arrival) {
  return "barrier " + std::to_string(arrival.id) + " (line " + std::to_string(arrival.line) + ")";
}

}  // namespace

void Barriers::arrive(unsigned warp, const Arrival& arrival) {
  Barrier& barrier = barriers_[arrival.id];
  Clock& clock = clocks_[warp];
  if (barrier.arrived.none()) barrier.first = arrival;
  if (arrival.id == 0 && arrival != barrier.first) fail("warps diverged at a barrier");
  if (arrival.warps != barrier.first.warps)
    fail(("warps disagree on the size of " + describe(arrival)).c_str());
  // In another order of warps, an arrival that need not follow the last opening would count for it.
  if (barrier.arrived[warp] ||
      !std::ranges::equal(clock, barrier.last_opening, std::greater_equal())) {
    fail(("an overflow: warp " + std::to_string(warp) + " can reach " + describe(arrival) +
          " before its last use is over")
             .c_str());
  }
  ++clock[warp];
  std::ranges::transform(barrier.arrivals, clock, barrier.arrivals.begin(), std::ranges::max);
  barrier.arrived[warp] = true;
  waiting_[warp] = arrival.waits;
  waits_at_[warp] = arrival.id;
  if (barrier.arrived.count() == arrival.warps) open(barrier);
}

void Barriers::open(Barrier& barrier) {
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    if (!waiting_[warp] || waits_at_[warp] != barrier.first.id) continue;
    waiting_[warp] = false;
    clocks_[warp] = barrier.arrivals;
  }
  barrier.last_opening = barrier.arrivals;
  barrier.arrived.reset();
  ++barrier.openings;
}

void Barriers::check_empty() const {
  std::string pending;
  for (const Barrier& barrier : barriers_) {
    if (barrier.arrived.none()) continue;
    pending += "; " + describe(barrier.first) + " has " + std::to_string(barrier.arrived.count()) +
               " of " + std::to_string(barrier.first.warps) + " warps";
  }
  if (pending.empty()) return;
  fail(((waiting_.any() ? "a deadlock" : "an exit with a barrier pending") + pending).c_str());
}

}  // namespace linattn::emulator
