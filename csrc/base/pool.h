// Which row of the states each sequence of a step reads and updates.
#pragma once

#include "base/views.h"

namespace linattn {

struct Pool {
  static constexpr std::int64_t kSkipped = -1;

  Integers slots;  // [B]; without them, sequence b has row b
  std::int64_t rows = 0;

  // A slot that is too large is skipped like a negative one, since a GPU checks only afterwards.
  LINATTN_INLINE std::int64_t row_of(std::int64_t sequence) const {
    if (!slots) return sequence;
    const std::int64_t slot = slots[sequence];
    return slot >= 0 && slot < rows ? slot : kSkipped;
  }
};

}  // namespace linattn
