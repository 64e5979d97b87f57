// How a step's token enters the state, in place.
#pragma once

#include "window/problem.h"

namespace linattn::window {

// The token takes `row`. A turn of the ring gives it the oldest token's, which no query of the step
// sees. To keep a state in order instead, the `moved` rows first go up by one.
struct Advance {
  Range moved;
  std::int64_t row = History::kNone;
  Filling after;

  LINATTN_INLINE Advance(const Problem& problem, const History& history)
      : after{lesser(history.size(), problem.layout.state_rows()), history.turns()} {
    const Layout& layout = problem.layout;
    const bool is_sink = history.size() <= layout.sinks;
    if (history.size() == history.held() || (!is_sink && layout.window == 0)) return;
    if (is_sink) {
      row = history.held();
    } else if (problem.ring || history.turns() > 0) {
      row = history.state_row(history.held());
      after.turns = history.turns() + 1 < layout.window ? history.turns() + 1 : 0;
    } else {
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
      Advance(problem, history).after.length(layout);
}

}  // namespace linattn::window
