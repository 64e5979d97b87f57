// Cuts sequences into segments, so that few long ones can keep a whole machine busy.
//
// Segments are numbered by slots. The host never reads the offsets, which may be on a GPU: it
// provides enough slots for any offsets, and each worker finds the segment of its slot, if any.
#pragma once

#include "base/sequences.h"

namespace linattn {

struct Segment {
  std::int64_t sequence = 0;  // the row of the states
  std::int64_t batch = 0;     // the row of the tokens
  int index = 0;              // within its sequence
  int count = 0;              // of its sequence; 0 for a slot that holds no segment
  // A sequence that is split has `count` places, from this one on, for its partial results.
  std::int64_t first_partial = 0;
  Range tokens;
};

struct Split {
  std::int64_t length = 0;  // of a full segment
  int count = 1;            // segments in the longest possible sequence

  LINATTN_INLINE bool splits() const { return count > 1; }

  LINATTN_INLINE std::int64_t slots(const Sequences& sequences) const {
    if (!splits() || sequences.count == 0) return sequences.count;
    return sequences.offsets ? sequences.count + sequences.length / length
                             : sequences.count * count;
  }

  // A packed sequence that is split has at most twice as many segments as it has full ones.
  LINATTN_INLINE std::int64_t partials(const Sequences& sequences) const {
    if (!splits() || sequences.count == 0) return 0;
    return sequences.offsets ? 2 * (sequences.length / length) : sequences.count * count;
  }

  LINATTN_INLINE Segment locate(const Sequences& sequences, std::int64_t slot) const {
    if (!sequences.offsets) {
      const std::int64_t row = slot / count;
      const auto index = static_cast<int>(slot % count);
      return {row, row, index, count, row * count, Range{0, sequences.length}.slice(index, length)};
    }
    const std::int64_t sequence = splits() ? packed_owner(sequences, slot) : slot;
    const Range tokens = sequences.packed_tokens(sequence);
    const std::int64_t full_before = splits() ? tokens.begin / length : 0;
    const std::int64_t index = slot - sequence - full_before;
    const std::int64_t segments = greater<std::int64_t>(1, ceil_div(tokens.size(), length));
    if (index < 0 || index >= segments) return {};
    return {sequence,
            0,
            static_cast<int>(index),
            static_cast<int>(segments),
            2 * full_before,
            tokens.slice(index, length)};
  }

  // Packed sequence n owns the slots from n + offset / length on, which leaves it at least one for
  // each of its segments.
  LINATTN_INLINE std::int64_t packed_owner(const Sequences& sequences, std::int64_t slot) const {
    std::int64_t low = 0;
    std::int64_t high = sequences.count - 1;
    while (low < high) {
      const std::int64_t middle = (low + high + 1) / 2;
      if (middle + sequences.offset(middle) / length <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

}  // namespace linattn
