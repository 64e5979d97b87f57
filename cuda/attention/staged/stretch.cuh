// What a warp sweeps: 16 columns of one head's state, over the part of a sequence that is in the
// slab. It also knows where those columns come from, and where they go.
#pragma once

#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

struct Stretch {
  const Work& work;
  Timeline line;
  Range slots;
  Sweep sweep;
  int head;
  int value_tile;
  bool active;  // or else the warp only helps to copy

  // The blocks of a head are neighbours, so that they share its records in the L2 cache.
  LINATTN_DEVICE static Stretch of_warp(const Work& work, const Sweeps& sweeps, int chunk) {
    unsigned index = reread::block_index();
    const auto take = [&](unsigned count) {
      const auto digit = static_cast<int>(index % count);
      index /= count;
      return digit;
    };
    const int tile =
        sweeps.first_tile + take(sweeps.blocks_per_head) * sweeps.tiles_per_block + reread::warp();
    const Sweep sweep = take(sweeps.directions()) == 0 ? sweeps.first : sweeps.last;
    const int head = take(work.problem.heads);
    const std::int64_t sequence = work.first_sequence(chunk) + index;
    const Timeline line = sequence < work.problem.sequences
                              ? Timeline::of(work.problem, chunk, sequence)
                              : Timeline::none();
    const Range slots{greater(line.slots.begin, work.slots.begin),
                      lesser(line.slots.end, work.slots.end)};
    return {work,
            line,
            slots,
            sweep,
            head,
            tile,
            reread::warp() < sweeps.tiles_per_block && tile < sweeps.end_tile};
  }

  // An empty sequence passes its state on in the slab of its first slot.
  LINATTN_DEVICE bool exists() const {
    return line.slots.begin < work.slots.end &&
           greater(line.slots.end, line.slots.begin + 1) > work.slots.begin;
  }

  LINATTN_DEVICE std::byte* record(std::int64_t slot) const {
    return work.record(line.batch, head, slot);
  }

  template <class State>
  LINATTN_DEVICE void open(State& state) const {
    const Problem& problem = work.problem;
    const bool opens = forward() ? has_start() : has_end();
    // Of the output heads that share a state, the first takes its gradient.
    if (!active || (!forward() && opens && head % problem.value.sharing != 0)) return;
    const StateRows& callers = forward() ? problem.initial : problem.grad.final;
    state.load(opens ? callers : carry().from, opens ? line.sequence : carry_row(), head);
  }

  template <class State>
  LINATTN_DEVICE void close(State& state) const {
    if (!active) return;
    const Problem& problem = work.problem;
    const bool closes = forward() ? has_end() : has_start();
    const StateRows& callers = forward() ? problem.final : problem.grad.initial;
    state.store(closes ? callers : carry().to, closes ? line.sequence : carry_row(), head);
    if (closes && !problem.backward && problem.centre) state.clear_centre(line.sequence, head);
  }

 private:
  LINATTN_DEVICE bool forward() const { return sweep == Sweep::kForward; }
  LINATTN_DEVICE bool has_start() const { return line.slots.begin == slots.begin; }
  LINATTN_DEVICE bool has_end() const { return line.slots.end == slots.end; }
  LINATTN_DEVICE const Carry& carry() const { return forward() ? work.forward : work.reverse; }
  LINATTN_DEVICE std::int64_t carry_row() const { return line.batch - work.rows.begin; }
};

}  // namespace linattn::cuda::attention::staged
