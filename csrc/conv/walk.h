// The walk along one segment of a sequence, which is the same on every back end.
#pragma once

#include "base/walks.h"
#include "conv/problem.h"

namespace linattn::conv {

// One trip over a call's walks. A sequence with a snapshot stores it in one turn and does the rest
// in the other. The others are done after turn 0.
struct Pass {
  Split split;
  int turn = 0;
};

// A segment finds the window that it starts with by going over a few earlier tokens again. So
// segments are independent, and each result is stored by exactly one of them.
//
// `Window` holds some channels, and has these members:
//   lead()               how many earlier tokens it needs
//   start(row)           takes that row of the initial state, or zeros for kNoRow
//   advance(run, stores) takes up to kLongestRun neighbouring tokens, none of them ignored
//   restart_sums()       forgets what the earlier tokens have added to the weight's gradient
//   clear(tokens)        stores zeros as these tokens' results
//   finish(row)          ends the sequence, or the tokens before a snapshot
class Walk {
 public:
  LINATTN_INLINE Walk(const Problem& problem, const Pass& pass, std::int64_t index)
      : problem_(problem),
        pass_(pass),
        index_(index),
        segment_(segment_of(problem.sequences, pass.split, index)),
        sequence_(segment_.count > 0 ? sequence_tokens(problem.sequences, segment_.sequence)
                                     : Range{}) {}

  LINATTN_INLINE std::int64_t batch() const { return segment_.batch; }

  // A walk without a segment is skipped.
  LINATTN_INLINE PoolRows rows() const {
    return segment_.count > 0 ? problem_.pool.rows_of(segment_.sequence, sequence_.size())
                              : PoolRows{};
  }

#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `window` runs where its caller does
#endif
  template <class Window>
  LINATTN_INLINE void clear_margins(Window& window) const {
    if (!problem_.sequences.offsets || !problem_.token_result() || pass_.turn > 0) return;
    const Margins margins(problem_.sequences, pass_.split, index_);
    window.clear(margins.before);
    window.clear(margins.after);
  }

  // Stores the segment's results if the problem has any, and in the last segment the states. A
  // state is the last few inputs, so a snapshot is a short walk of its own.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Window>
  LINATTN_INLINE void run(Window& window) const {
    const PoolRows own = rows();
    if (own.snapshot == kNoRow && pass_.turn > 0) return;
    const int snapshot_turn = own.snapshot == own.read ? 1 : 0;  // the read row is written last
    const bool is_snapshot = own.snapshot != kNoRow && pass_.turn == snapshot_turn;
    const std::int64_t end = sequence_.begin + (is_snapshot ? own.snapshot_at : own.tokens);
    const Range tokens =
        problem_.token_result() && !is_snapshot ? segment_.tokens : Range{end, end};
    const bool is_last = segment_.index + 1 == segment_.count;
    if (own.is_skipped || (!is_last && next_kept(tokens) == tokens.end))
      return window.clear(tokens);
    const std::int64_t row = !is_last ? kNoRow : (is_snapshot ? own.snapshot : own.written);
    slide(window, tokens, own.read);
    if (row != kNoRow) window.finish(row);
  }

 private:
  static constexpr int kStride = 16;  // padding is crossed this many tokens at a time

  // Fills the window from earlier tokens and the state in `row`, and slides it along `tokens`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Window>
  LINATTN_INLINE void slide(Window& window, Range tokens, std::int64_t row) const {
    std::int64_t token = tokens.begin;
    int lead = window.lead();
    for (; lead > 0; --lead) {
      const std::int64_t earlier = last_kept({sequence_.begin, token});
      if (earlier < sequence_.begin) break;
      token = earlier;
    }
    window.start(lead > 0 ? row : kNoRow);
    while (token < tokens.end) {
      const bool stores = token >= tokens.begin;
      const std::int64_t end = stores ? tokens.end : tokens.begin;
      const std::int64_t first = next_kept({token, end});
      if (stores) window.clear({token, first});
      token = next_ignored({first, lesser(first + Window::kLongestRun, end)});
      if (token > first) window.advance({first, token}, stores);
      if (!stores && token == end) window.restart_sums();
    }
  }

  LINATTN_INLINE bool ignores(std::int64_t token) const {
    return problem_.mask.ignores(segment_.batch, token);
  }

  // Without a branch, so that a GPU waits for the loads together.
  LINATTN_INLINE bool ignores_stride(std::int64_t first) const {
    int count = 0;
    for (int i = 0; i < kStride; ++i) count += ignores(first + i) ? 1 : 0;
    return count == kStride;
  }

  // These give the place just outside `range` if it has no such token.
  LINATTN_INLINE std::int64_t next_kept(Range range) const {
    while (range.size() > 0 && ignores(range.begin))
      range.begin += range.size() >= kStride && ignores_stride(range.begin) ? kStride : 1;
    return range.begin;
  }

  LINATTN_INLINE std::int64_t last_kept(Range range) const {
    while (range.size() > 0 && ignores(range.end - 1))
      range.end -= range.size() >= kStride && ignores_stride(range.end - kStride) ? kStride : 1;
    return range.end - 1;
  }

  LINATTN_INLINE std::int64_t next_ignored(Range range) const {
    if (problem_.mask.data == nullptr) return range.end;
    while (range.size() > 0 && !ignores(range.begin)) ++range.begin;
    return range.begin;
  }

  const Problem& problem_;
  const Pass& pass_;
  std::int64_t index_;
  Segment segment_;  // empty if this walk has none
  Range sequence_;
};

// Calls run(problem, pass) for each pass of the call, in order. A sequence's last segment would
// overwrite the state that its first one reads, so a step that is split stores its outputs in one
// pass and its states in another.
template <class Run>
void for_each_pass(const Problem& problem, const Split& split, Run run) {
  const bool needs_outputs = problem.pool.needs_outputs();
  const bool would_race = problem.is_in_place() && split.splits() && !problem.pool.dry_run;
  const auto take_turns = [&](const Problem& part, const Split& its_split) {
    for (int turn = 0; turn < (part.pool.snapshot_slots ? 2 : 1); ++turn)
      run(part, Pass{its_split, turn});
  };
  if (needs_outputs && !would_race) return take_turns(problem, split);
  if (needs_outputs) {
    Problem outputs = problem;
    outputs.final = {};
    outputs.pool.snapshot_slots = {};
    take_turns(outputs, split);
  }
  Problem states = problem;
  states.out = {};
  take_turns(states, {greater<std::int64_t>(1, problem.sequences.length)});
}

// Where an input of the window came from, and so where its gradient goes: a token from 0 on, or tap
// j of the initial state as j - (W - 1). Anything lower has no gradient.
using Place = std::int64_t;

}  // namespace linattn::conv
