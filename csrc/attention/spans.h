// The backward pass of a causal call takes its tokens in spans. At the start of each it moves the
// centre (centre.h) if it normalises, and takes a checkpoint (decay_grad.h) if the decay needs a
// gradient.
#pragma once

#include "attention/route.h"

namespace linattn::attention {

struct Span {
  Range tokens;
  std::int64_t index;       // of its centre in the workspace
  std::int64_t checkpoint;  // the entry for the state before it; Route::kNone if there is none
  std::int64_t share;       // among the span_shares() of its row of the batch
};

// With decay every span has kSpan tokens. Without, the state's mean settles as it grows, so spans
// double in length up to 8 kSpan. No span crosses the end of a segment.
LINATTN_INLINE Span span_around(const Problem& problem, const Plan& plan, const Task& task,
                                std::int64_t token) {
  const std::int64_t position = task.segment * plan.split.length + token - task.keys.begin;
  std::int64_t length = kSpan;
  while (!problem.log_decay && length < 8 * kSpan && 2 * length <= position) length *= 2;
  const std::int64_t aligned = token - (position & (length - 1));
  const Range tokens{greater(aligned, task.keys.begin), lesser(aligned + length, task.keys.end)};

  // Spans that do not open a sequence start at least kSpan tokens after the row's start and after
  // each other, also in a packed call. So start / kSpan gives each a place of its own.
  const bool opens = task.segment == 0 && tokens.begin == task.keys.begin;
  const std::int64_t inner = inner_spans(problem);
  const std::int64_t index =
      opens ? problem.batch * inner + task.sequence : task.batch * inner + tokens.begin / kSpan - 1;
  const bool has_checkpoint = problem.grad.log_decay && (!opens || problem.initial.kv);
  const std::int64_t share =
      opens ? inner + task.sequence - task.batch : index - task.batch * inner;
  return {tokens, index, has_checkpoint ? plan.sums + index : Route::kNone, share};
}

// Whether a route of the pass for dq or dk, or of its sums, has anything to do between spans.
LINATTN_INLINE bool stops_at_spans(const Problem& problem, const Route& route) {
  return moves_centre(problem) || (problem.grad.log_decay && route.target < 0);
}

// Calls sweep(tokens) on the tokens, in one go unless it `stops`. If so, it calls move_centre(span)
// before each span that needs it, and checkpoint(entry) whenever the state is that of a checkpoint.
template <class MoveCentre, class SweepTokens, class Checkpoint>
LINATTN_INLINE void for_each_span(const Problem& problem, const Plan& plan, const Route& route,
                                  Sweep direction, Range tokens, bool stops, MoveCentre move_centre,
                                  SweepTokens sweep, Checkpoint checkpoint) {
  const bool forward = direction == Sweep::kForward;
  while (tokens.size() > 0) {
    Range next = tokens;
    std::int64_t entry = Route::kNone;
    if (stops) {
      const Span span =
          span_around(problem, plan, route.task, forward ? tokens.begin : tokens.end - 1);
      next = {greater(tokens.begin, span.tokens.begin), lesser(tokens.end, span.tokens.end)};
      if (route.target < 0) entry = span.checkpoint;
      if (moves_centre(problem)) move_centre(span);
    }
    if (forward && entry >= 0) checkpoint(entry);
    sweep(next);
    if (!forward && entry >= 0) checkpoint(entry);
    if (!stops) return;
    tokens = forward ? Range{next.end, tokens.end} : Range{tokens.begin, next.begin};
  }
}

}  // namespace linattn::attention
