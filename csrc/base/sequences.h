// Which tokens belong to which sequence, in a plain batch or a packed one.
#pragma once

#include "base/views.h"

namespace linattn {

// The direction in time of a pass over the tokens.
enum class Sweep : std::uint8_t { kForward, kReverse };

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  LINATTN_INLINE std::int64_t size() const { return end - begin; }

  // The `index`-th slice of `length` tokens; the last ones may be short or empty.
  LINATTN_INLINE Range slice(std::int64_t index, std::int64_t length) const {
    return {lesser(begin + index * length, end), lesser(begin + (index + 1) * length, end)};
  }
};

// `count` sequences: each a row of `length` tokens, or with offsets all packed into one such row.
struct Sequences {
  Integers offsets;
  std::int64_t count = 0;
  std::int64_t length = 0;

  // Offset `n`, kept within the row whatever it holds.
  LINATTN_INLINE std::int64_t offset(std::int64_t n) const {
    return clamped<std::int64_t>(offsets[n], 0, length);
  }

  LINATTN_INLINE Range packed_tokens(std::int64_t n) const {
    const std::int64_t begin = offset(n);
    return {begin, greater(begin, offset(n + 1))};
  }

  // The tokens after the last packed sequence.
  LINATTN_INLINE Range packed_tail() const { return {offset(count), length}; }
};

}  // namespace linattn
