// How a step shares its sequences between a back end's two kinds of kernels. Short sequences go
// token by token, and the chunked kernels take the others. Each kind passes over the other's.
#pragma once

#include "attention/problem.h"
#include "base/segments.h"

namespace linattn::attention {

// All positions of a sequence in its row of the batch. It runs the first PoolRows::tokens of them.
LINATTN_INLINE Range positions_of(const Problem& problem, std::int64_t sequence) {
  return problem.offsets ? problem.key_sequences().packed_tokens(sequence)
                         : Range{0, problem.key_length};
}

LINATTN_INLINE PoolRows rows_of(const Problem& problem, std::int64_t sequence) {
  return problem.pool.rows_of(sequence, positions_of(problem, sequence).size());
}

// Whether a sequence goes token by token. In a step, those that are skipped or empty always do.
LINATTN_INLINE bool is_stepped(const Problem& problem, const PoolRows& rows) {
  return problem.in_place && rows.tokens <= problem.most_steps;
}

// Whether a step's shapes allow a sequence that is not stepped.
LINATTN_INLINE bool may_chunk(const Problem& problem) {
  return problem.key_length > problem.most_steps;
}

// The part of a segment that the chunked kernels run: nothing of a stepped sequence, and only the
// accepted tokens of another. `length` is that of a full segment.
LINATTN_INLINE Segment chunked_part(const Problem& problem, Segment segment, std::int64_t length) {
  if (!problem.in_place || segment.count == 0) return segment;
  const PoolRows rows = rows_of(problem, segment.sequence);
  const std::int64_t left = rows.tokens - segment.index * length;
  if (is_stepped(problem, rows) || left <= 0) return {};
  segment.count = static_cast<int>(ceil_div(rows.tokens, length));
  segment.tokens = segment.tokens.slice(0, left);
  return segment;
}

// The row of Problem::initial that a sequence starts from, or kNoRow for the empty state.
LINATTN_INLINE std::int64_t initial_row(const Problem& problem, std::int64_t sequence) {
  return problem.in_place ? rows_of(problem, sequence).read : sequence;
}

// The row of Problem::final that gets a sequence's last state, or kNoRow.
LINATTN_INLINE std::int64_t final_row(const Problem& problem, std::int64_t sequence) {
  return problem.in_place ? rows_of(problem, sequence).written : sequence;
}

// Row `row` of Problem::final gets the state as it is before the token at position `token`.
struct Snapshot {
  std::int64_t row = kNoRow;
  std::int64_t token = 0;

  LINATTN_INLINE explicit operator bool() const { return row != kNoRow; }
};

// The snapshot that a sweep over `tokens` of a sequence takes, if any. One between two segments
// belongs to the earlier.
LINATTN_INLINE Snapshot snapshot_in(const Problem& problem, std::int64_t sequence, Range tokens) {
  if (!problem.pool.snapshot_slots) return {};
  const PoolRows rows = rows_of(problem, sequence);
  const std::int64_t token = positions_of(problem, sequence).begin + rows.snapshot_at;
  const bool has_begun = tokens.begin < token || (tokens.begin == token && rows.snapshot_at == 0);
  return has_begun && token <= tokens.end ? Snapshot{rows.snapshot, token} : Snapshot{};
}

}  // namespace linattn::attention
