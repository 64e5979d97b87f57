// How a step's token enters the state, in place.
#pragma once

#include "window/problem.h"

namespace linattn::window {

// The `moved` rows each go up by one, and then the token takes `row`.
struct Advance {
  Range moved;
  std::int64_t row = History::kNone;

  LINATTN_INLINE Advance(const Layout& layout, const History& history) {
    if (history.size() == history.held()) return;
    if (history.size() <= layout.sinks) {
      row = history.held();
    } else if (layout.window > 0) {
      const std::int64_t end = layout.state_rows();
      moved = {end - lesser(history.held() - layout.sinks, layout.window - 1), end};
      row = end - 1;
    }
  }
};

// Every history depends on its length, so this comes after all heads have advanced.
LINATTN_INLINE void advance_length(const Problem& problem, std::int64_t sequence) {
  const Layout& layout = problem.layout;
  const History history(layout, sequence);
  if (history.size() == history.held()) return;
  problem.step_lengths[history.slot() * layout.lengths.stride] =
      lesser(history.size(), layout.state_rows());
}

}  // namespace linattn::window
