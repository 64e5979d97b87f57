// How a step's tokens enter the pool, after all queries have read it.
#pragma once

#include "window/problem.h"

namespace linattn::window {

// One of the two states that a sequence stores: its snapshot, and the state after all its tokens.
//
// A state's places are its rows as they would lie in order. The row of the pool that the sequence
// started from only gets the places of new tokens. Each of those turns the ring, and so takes the
// row of a token that has left the window. To keep a state in order instead, the `moved` rows first
// go up by `shift`. Any other row of the pool gets all places.
class Advance {
 public:
  static constexpr int kStates = 2;

  std::int64_t slot = kNoRow;  // the row of the pool; without one, nothing is written
  Range moved;
  std::int64_t shift = 0;

  // `turn` counts up to kStates. A state that overwrites the sequence's initial one comes last.
  LINATTN_INLINE Advance(const Problem& problem, const History& history, std::int64_t sequence,
                         int turn)
      : layout_(problem.layout), history_(history) {
    const PoolRows rows = layout_.pool.rows_of(sequence, history.tokens().size());
    const bool is_snapshot = (turn == 0) == (rows.snapshot != rows.read);
    const std::int64_t target = is_snapshot ? rows.snapshot : rows.written;
    if (target == kNoRow) return;
    size_ = history.size_after(is_snapshot ? rows.snapshot_at : rows.tokens);
    if (target == rows.read && size_ == history.held()) return;
    slot = target;

    const std::int64_t sinks = layout_.sinks;
    const std::int64_t end = layout_.state_rows();
    const std::int64_t added = greater(size_, sinks) - greater(history.held(), sinks);
    const bool turns = layout_.window > 0 && (problem.ring || history.turns() > 0);
    after_ = {lesser(size_, end), turns ? (history.turns() + added) % layout_.window : 0};
    sink_places_ = {0, sinks};
    window_places_ = {sinks, end};
    if (target != rows.read) return;
    sink_places_ = {lesser(history.held(), sinks), lesser(size_, sinks)};
    window_places_.begin = greater(end - added, sinks);
    if (turns || added == 0) return;
    shift = added;
    moved = {lesser(greater(end - (history.held() - sinks), sinks + shift), end), end};
  }

  // The number of rows to write, after the `moved` ones have moved.
  LINATTN_INLINE std::int64_t writes() const { return sink_places_.size() + window_places_.size(); }

  struct Write {
    Row from;  // null for zeros
    Row to;
  };

  LINATTN_INLINE Write write(const HistoryRows& of, int head, std::int64_t number) const {
    const bool is_sink = number < sink_places_.size();
    const std::int64_t place =
        is_sink ? sink_places_.begin + number : window_places_.begin + number - sink_places_.size();
    std::int64_t row = is_sink ? place : place + after_.turns;
    if (row >= layout_.state_rows()) row -= layout_.window;
    const std::int64_t key = history_.in_ordered_row(place, size_);
    Write write{{nullptr, of.state_dtype}, {of.state.at(slot, head, row), of.state_dtype}};
    if (key != History::kNone) write.from = history_.row(of, head, key);
    return write;
  }

  LINATTN_INLINE std::int64_t length() const { return after_.length(layout_); }

 private:
  const Layout& layout_;
  const History& history_;
  std::int64_t size_ = 0;  // of the history that the state ends with
  Filling after_;
  Range sink_places_;
  Range window_places_;
};

// Stores the lengths of a sequence's states. Every history depends on its length, so this comes
// after all heads have advanced.
LINATTN_INLINE void advance_lengths(const Problem& problem, std::int64_t sequence) {
  const History history(problem.layout, sequence);
  for (int turn = 0; turn < Advance::kStates; ++turn) {
    const Advance advance(problem, history, sequence, turn);
    if (advance.slot != kNoRow)
      problem.step_lengths[advance.slot * problem.layout.lengths.stride] = advance.length();
  }
}

}  // namespace linattn::window
