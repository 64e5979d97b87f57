// Which rows of a pool of states each sequence of a step reads and writes. Every operator's kernels
// ask this file, on every device. docs/serving.md describes the arguments.
#pragma once

#include "base/views.h"

namespace linattn {

inline constexpr std::int64_t kNoRow = -1;

// What one sequence does with the states.
struct PoolRows {
  // A skipped sequence touches no state, and its outputs are 0.
  bool is_skipped = true;
  std::int64_t tokens = 0;         // its first tokens, which the call runs; the others are left out
  std::int64_t read = kNoRow;      // kNoRow is the empty state
  std::int64_t written = kNoRow;   // gets the state after `tokens`
  std::int64_t snapshot = kNoRow;  // gets the state after `snapshot_at` of them; it may be `read`
  std::int64_t snapshot_at = 0;
};

// Each vector has a number for each sequence, or is absent. Without any, which is so in every call
// but a step, sequence n reads and writes row n.
struct Pool {
  Integers slots;
  std::int64_t rows = 0;
  Integers read_slots = {};
  Integers snapshot_at = {};
  Integers snapshot_slots = {};
  Integers accepted = {};
  bool dry_run = false;

  // Whether anyone reads the outputs. Otherwise the kernels need not compute or write them.
  LINATTN_INLINE bool needs_outputs() const { return !accepted; }

  // Whether each sequence runs all its tokens, and only updates its own row.
  LINATTN_INLINE bool only_updates() const {
    return !read_slots && !snapshot_slots && !accepted && !dry_run;
  }

  // For a sequence of `length` tokens. One with an index that is too large is skipped, since a GPU
  // checks the indices only afterwards.
  LINATTN_INLINE PoolRows rows_of(std::int64_t n, std::int64_t length) const {
    const std::int64_t slot = slots ? slots[n] : n;
    if (slot < 0 || (slots && slot >= rows)) return {};
    PoolRows own{false, accepted ? accepted[n] : length, slot, dry_run ? kNoRow : slot};
    if (own.tokens < 0 || own.tokens > length) return {};
    if (read_slots) {
      own.read = greater(read_slots[n], kNoRow);
      if (own.read >= rows) return {};
    }
    if (snapshot_slots && snapshot_slots[n] >= 0 && snapshot_at[n] >= 0) {
      own.snapshot = snapshot_slots[n];
      own.snapshot_at = snapshot_at[n];
      if (own.snapshot >= rows || own.snapshot_at > own.tokens) return {};
    }
    return own;
  }
};

}  // namespace linattn
