// Writes a step's keys and values into the pool.
#pragma once

#include "cpu/window/rows.h"
#include "window/advance.h"

namespace linattn::cpu::window::LINATTN_ISA {

// For one sequence: its keys and its values, each if `head` is the one that acts for them.
template <class T>
void advance_rows(const Problem& problem, const History& history, std::int64_t sequence, int head) {
  for (int turn = 0; turn < Advance::kStates; ++turn) {
    const Advance advance(problem, history, sequence, turn);
    for (const HistoryRows* rows : {&problem.key, &problem.value}) {
      if (advance.slot == kNoRow || !rows->state.owned_by(head)) continue;
      const auto at = [&](std::int64_t row) { return rows->state.at(advance.slot, head, row); };
      const std::int64_t bytes = std::int64_t{rows->width} * size_of(rows->state_dtype);
      const std::int64_t run = rows->state.row_stride == bytes ? advance.moved.size() : 1;
      for (std::int64_t row = advance.moved.begin; row < advance.moved.end; row += run)
        std::memmove(at(row - advance.shift), at(row), run * bytes);
      for (std::int64_t n = 0; n < advance.writes(); ++n) {
        const Advance::Write write = advance.write(*rows, head, n);
        copy<T>(write.from, rows->width, write.to);
      }
    }
  }
}

}  // namespace linattn::cpu::window::LINATTN_ISA
