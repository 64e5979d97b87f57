// What makes a step's indices wrong, for the checks of every device. Kernels need only pool.h.
#pragma once

#include "base/pool.h"
#include "base/walks.h"

namespace linattn {

// The rows that one sequence of a step lays claim to.
struct Claims {
  bool is_out_of_range = false;  // one of its own indices, so that the kernels skip it
  std::int64_t read = kNoRow;
  std::int64_t written = kNoRow;
  std::int64_t snapshot = kNoRow;

  LINATTN_INLINE bool writes(std::int64_t row) const {
    return row != kNoRow && (row == written || row == snapshot);
  }

  LINATTN_INLINE bool writes_twice() const { return written != kNoRow && written == snapshot; }

  // Whether another sequence writes a row that this one reads or writes.
  LINATTN_INLINE bool is_disturbed_by(const Claims& other) const {
    return other.writes(read) || other.writes(written) || other.writes(snapshot);
  }
};

// A sequence that is out of range claims nothing, unless the call has no output to report that in.
// It then claims its own row, which a GPU fills with NaN.
LINATTN_INLINE Claims claims_of(const Pool& pool, const Sequences& sequences, std::int64_t n) {
  const PoolRows rows = pool.rows_of(n, sequence_tokens(sequences, n).size());
  if (!rows.is_skipped) return {false, rows.read, rows.written, rows.snapshot};
  const std::int64_t slot = pool.slots ? pool.slots[n] : n;
  if (slot < 0) return {};
  return {true, kNoRow, pool.needs_outputs() || slot >= pool.rows ? kNoRow : slot};
}

// Whether the step has any index that could be wrong.
LINATTN_INLINE bool has_indices(const Pool& pool) {
  return pool.slots || pool.read_slots || pool.snapshot_slots || pool.accepted;
}

}  // namespace linattn
