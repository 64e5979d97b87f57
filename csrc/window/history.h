// Which keys a query has in its softmax part, and where they lie in memory.
//
// A sequence's history is the tokens that its initial state holds, and then its unmasked tokens,
// numbered from 0. A query that has seen c of them, itself included, has
//
//   the sinks         0 ... sinks - 1, as far as they exist;
//   the window        c - window ... c - 1, without the sinks;
//   all between       in the linear state. An unmasked token evicts number c - window - 1 into it.
//
// So masks, packing and states all come down to these numbers.
//
// A state has the sinks in its first rows. Its other rows are a ring: when that is in order, the
// newest token is in the last row, and after each turn in the next one, wrapping round.
#pragma once

#include "base/dtype.h"
#include "base/pool.h"
#include "base/sequences.h"

namespace linattn::window {

struct Row {
  std::byte* data;  // null for a row that does not exist
  DType dtype;
};

// The keys or the values of all histories, or their gradients.
struct HistoryRows {
  Rows tokens;  // [B, heads, T, width]
  Rows state;   // [N, heads, sinks + window, width]
  DType token_dtype = DType::kFloat32;
  DType state_dtype = DType::kFloat32;
  int width = 0;
};

// All that the histories of a call depend on.
struct Layout {
  Sequences sequences;
  std::int64_t sinks = 0;
  std::int64_t window = 0;
  Integers lengths;  // of each initial state, if there is one; see Filling
  Pool pool;
  // Whether the state's keys and values are copies with a row for each sequence, and not the
  // pool's.
  bool is_by_sequence = false;

  // With a mask and more than one token, two dense tables. counts is [B, T + 1]: the unmasked
  // tokens before each place of a row. positions is [B, T]: where the row's unmasked tokens stand.
  Mask mask;
  const std::int64_t* counts = nullptr;
  const std::int64_t* positions = nullptr;

  LINATTN_INLINE std::int64_t state_rows() const { return sinks + window; }
};

// What a state's length says: it is filled - turns (sinks + window + 1). So only a turned ring has
// a negative one, and every state that earlier releases stored is read as being in order.
struct Filling {
  std::int64_t filled = 0;
  std::int64_t turns = 0;  // below the window

  // A length that no state can have is clamped to the rows.
  LINATTN_INLINE static Filling of(const Layout& layout, std::int64_t length) {
    const std::int64_t rows = layout.state_rows();
    if (length >= 0) return {lesser(length, rows), 0};
    const std::int64_t turns = -(length + 1) / (rows + 1) + 1;
    return turns < layout.window ? Filling{length + turns * (rows + 1), turns} : Filling{};
  }

  LINATTN_INLINE std::int64_t length(const Layout& layout) const {
    return filled - turns * (layout.state_rows() + 1);
  }
};

class History {
 public:
  static constexpr std::int64_t kNone = -1;

  // The history of one sequence. It is empty if the pool skips the sequence.
  LINATTN_INLINE History(const Layout& layout, std::int64_t sequence) : layout_(&layout) {
    const Sequences& all = layout.sequences;
    batch_ = all.offsets ? 0 : sequence;
    tokens_ = all.offsets ? all.packed_tokens(sequence) : Range{0, all.length};
    const PoolRows rows = layout.pool.rows_of(sequence, tokens_.size());
    slot_ = layout.is_by_sequence ? sequence : rows.read;
    if (rows.is_skipped) return;
    if (layout.lengths && rows.read != kNoRow) {
      const Filling filling = Filling::of(layout, layout.lengths[rows.read]);
      held_ = filling.filled;
      turns_ = filling.turns;
    }
    before_ = unmasked_before(tokens_.begin);
    size_ = held_ + unmasked_before(tokens_.end) - before_;
  }

  // See Task::rebound().
  LINATTN_INLINE void rebind(const Layout& same) { layout_ = &same; }

  LINATTN_INLINE std::int64_t batch() const { return batch_; }  // the row of the tokens
  LINATTN_INLINE std::int64_t slot() const { return slot_; }    // the row of the initial state
  LINATTN_INLINE Range tokens() const { return tokens_; }
  LINATTN_INLINE std::int64_t held() const { return held_; }    // by the initial state
  LINATTN_INLINE std::int64_t turns() const { return turns_; }  // of its ring
  LINATTN_INLINE std::int64_t size() const { return size_; }
  // Its size after the sequence's first `tokens`, ignored ones included.
  LINATTN_INLINE std::int64_t size_after(std::int64_t tokens) const {
    return seen_by(tokens_.begin + tokens - 1);
  }

  // Both ends of these ranges never fall as their argument grows.
  LINATTN_INLINE Range sinks_of(std::int64_t query) const {
    return {0, lesser(layout_->sinks, seen_by(query))};
  }
  LINATTN_INLINE Range window_of(std::int64_t query) const {
    const std::int64_t seen = seen_by(query);
    return {greater(layout_->sinks, seen - layout_->window), greater(layout_->sinks, seen)};
  }
  // For a key of the window. A sink is seen to the end.
  LINATTN_INLINE Range queries_of(std::int64_t key) const {
    return {first_to_see(key), first_to_see(key + layout_->window)};
  }
  LINATTN_INLINE std::int64_t first_to_see(std::int64_t key) const {
    if (key >= size_) return tokens_.end;
    return key < held_ ? tokens_.begin : token_of(key);
  }

  LINATTN_INLINE std::int64_t evicted_by(std::int64_t token) const {
    const std::int64_t key = seen_by(token) - layout_->window - 1;
    return key >= layout_->sinks && !layout_->mask.ignores(batch_, token) ? key : kNone;
  }

  // The key in a row of a state that is in order, and ends with the history's first `size` keys.
  LINATTN_INLINE std::int64_t in_ordered_row(std::int64_t row, std::int64_t size) const {
    if (row < layout_->sinks) return row < size ? row : kNone;
    const std::int64_t key = size - (layout_->state_rows() - row);
    return key >= layout_->sinks ? key : kNone;
  }

  LINATTN_INLINE Row row(const HistoryRows& of, int head, std::int64_t key) const {
    if (key >= held_) return {of.tokens.at(batch_, head, token_of(key)), of.token_dtype};
    return {of.state.at(slot_, head, state_row(key)), of.state_dtype};
  }

  // The row of a key that the initial state holds.
  LINATTN_INLINE std::int64_t state_row(std::int64_t key) const {
    if (key < layout_->sinks) return key;
    const std::int64_t past_end = key - held_ + turns_;
    return past_end + (past_end < 0 ? layout_->state_rows() : layout_->sinks);
  }

 private:
  LINATTN_INLINE std::int64_t unmasked_before(std::int64_t token) const {
    if (layout_->counts != nullptr)
      return layout_->counts[batch_ * (layout_->sequences.length + 1) + token];
    return token > 0 && layout_->mask.ignores(batch_, 0) ? 0 : token;
  }

  LINATTN_INLINE std::int64_t seen_by(std::int64_t query) const {
    return size_ == 0 ? 0 : held_ + unmasked_before(query + 1) - before_;
  }

  LINATTN_INLINE std::int64_t token_of(std::int64_t key) const {
    const std::int64_t count = before_ + key - held_;
    if (layout_->positions == nullptr) return count;
    return layout_->positions[batch_ * layout_->sequences.length + count];
  }

  const Layout* layout_;
  std::int64_t slot_;
  std::int64_t batch_;
  Range tokens_;
  std::int64_t held_ = 0;
  std::int64_t turns_ = 0;
  std::int64_t before_ = 0;  // unmasked tokens of the row, before this sequence
  std::int64_t size_ = 0;
};

}  // namespace linattn::window
