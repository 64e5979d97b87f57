// For operators that walk each segment token by token, and store a result for every token.
#pragma once

#include "base/segments.h"

namespace linattn {

LINATTN_INLINE Split split_every(std::int64_t length, const Sequences& sequences) {
  return {length, static_cast<int>(greater<std::int64_t>(1, ceil_div(sequences.length, length)))};
}

// One walk for each slot. A packed call has at least enough to clear every token.
LINATTN_INLINE std::int64_t walk_count(const Sequences& sequences, const Split& split) {
  return greater<std::int64_t>(split.slots(sequences), sequences.offsets ? split.count : 0);
}

// An empty one if this walk has none.
LINATTN_INLINE Segment segment_of(const Sequences& sequences, const Split& split,
                                  std::int64_t walk) {
  return walk < split.slots(sequences) ? split.locate(sequences, walk) : Segment{};
}

// All tokens of sequence n, in its row of the batch.
LINATTN_INLINE Range sequence_tokens(const Sequences& sequences, std::int64_t n) {
  return sequences.offsets ? sequences.packed_tokens(n) : Range{0, sequences.length};
}

// This walk's share of the tokens that lie outside all packed sequences.
struct Margins {
  Range before;
  Range after;

  LINATTN_INLINE Margins(const Sequences& sequences, const Split& split, std::int64_t walk) {
    if (!sequences.offsets) return;
    const Range share = Range{0, sequences.length}.slice(walk, split.length);
    before = {share.begin, lesser(share.end, sequences.offset(0))};
    after = {greater(share.begin, sequences.packed_tail().begin), share.end};
  }
};

}  // namespace linattn
