// Carries the summaries of a sequence's segments along it, in place and in a fixed order.
//
// The first summary in the direction of the sweep is already true. Each later one becomes the state
// at its segment's end, or the gradient at its start. No segment needs the last.
#pragma once

#include "scan/column.h"

namespace linattn::scan {

// The first segment of a sequence, or an empty one if the offsets make no sense.
LINATTN_INLINE Segment first_segment(const Sequences& sequences, const Split& split,
                                     std::int64_t sequence) {
  const std::int64_t slot = sequences.offsets ? sequence + sequences.offset(sequence) / split.length
                                              : sequence * split.count;
  const Segment segment = split.locate(sequences, slot);
  return segment.index == 0 ? segment : Segment{};
}

template <template <class> class RecurrenceOn, Sweep kSweep, class Column>
LINATTN_COLUMN void carry(const Column& column, const Plan& plan, const Segment& first, int band,
                          int cell) {
  using Recurrence = RecurrenceOn<Column>;
  using T = typename Column::Scalar;
  using Lanes = typename Column::Lanes;
  constexpr bool kForward = kSweep == Sweep::kForward;
  constexpr int kPlanes = kForward ? Recurrence::kCellPlanes : Recurrence::kGradientCellPlanes;
  constexpr int kAhead = sizeof(T) == 4 ? 8 : 2;  // summaries that a GPU waits for together

  const int count = first.count - 1;
  if (count < 2) return;
  const Problem& problem = column.problem();
  const auto summary = [&](Sweep of, int n) LINATTN_LAMBDA {
    return plan.summary<T>(problem, of, first.first_partial + (kForward ? n : count - n), band);
  };
  const auto get_cell = [&](int n, Lanes(&to)[kPlanes]) LINATTN_LAMBDA {
    const Tile<T> from = summary(kSweep, n).from(cell * kPlanes);
    Column::template repeat<kPlanes>([&](int p) LINATTN_LAMBDA { to[p] = column.get(from, p); });
  };
  const Lanes rate = Recurrence::rate(column, cell);
  Lanes running[kPlanes];
  get_cell(0, running);
  for (int next = 1; next < count; next += kAhead) {
    Lanes own[kAhead][kPlanes];
    Lanes elapsed[kAhead];
    Column::template repeat<kAhead>([&](int i) LINATTN_LAMBDA {
      const int n = lesser(next + i, count - 1);
      get_cell(n, own[i]);
      elapsed[i] = column.get(summary(Sweep::kForward, n), problem.carried_planes());
    });
    Column::template repeat<kAhead>([&](int i) LINATTN_LAMBDA {
      if (next + i >= count) return;
      Recurrence::join(running, own[i], elapsed[i], rate);
      const Tile<T> to = summary(kSweep, next + i).from(cell * kPlanes);
      Column::template repeat<kPlanes>([&](int p)
                                           LINATTN_LAMBDA { column.set(to, p, running[p]); });
    });
  }
}

}  // namespace linattn::scan
