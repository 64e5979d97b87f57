// What the chunked kernels need for a step on a pool. One small launch before them prepares it.
//
// A block must not read a row that another block of its launch writes. That would happen where a
// sequence is split, where output heads share a state, and where the blocks of a head's columns
// share z. In those cases they start from a copy of the row. All others read the pool itself.
#pragma once

#include "attention/stepping.h"
#include "cuda/attention/workspace.h"
#include "cuda/launch.h"

namespace linattn::cuda::attention {

using namespace linattn::attention;

enum StatePart : std::uint8_t { kKv, kZ };

LINATTN_INLINE const Rows& part_of(const StateRows& state, StatePart part) {
  return part == kKv ? state.kv : state.z;
}

// One head's kv or z, which is absent if `data` is null.
struct HeadState {
  std::byte* data = nullptr;
  std::int64_t row_stride = 0;

  LINATTN_INLINE static HeadState in(const Rows& rows, std::int64_t row, int head) {
    return rows && row != kNoRow ? HeadState{rows.at(row, head), rows.row_stride} : HeadState{};
  }

  // The same for a state to be written, which the first of the heads that share it does.
  LINATTN_INLINE static HeadState owned_in(const Rows& rows, std::int64_t row, int head) {
    return rows.owned_by(head) ? in(rows, row, head) : HeadState{};
  }

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }
};

// Copies of the kv or the z that sequences start from, in the pool's dtype and layout.
struct StateCopies {
  Rows rows;
  // With all rows of the batch laid end to end, only a sequence that crosses a multiple of this
  // many tokens has a copy. If it is 0, each has one.
  std::int64_t segment = 0;

  // The row of a sequence's copy, or kNoRow.
  LINATTN_INLINE std::int64_t row_of(const Problem& problem, std::int64_t sequence) const {
    if (!rows || segment == 0) return rows ? sequence : kNoRow;
    const Range own = positions_of(problem, sequence);
    const std::int64_t begin = problem.offsets ? own.begin : sequence * problem.key_length;
    const std::int64_t row = begin / segment;
    return (row + 1) * segment < begin + own.size() ? row : kNoRow;
  }
};

// Where a sequence starts from: its row of the pool, and those of any copies of its two parts.
struct StateSource {
  std::int64_t read = kNoRow;
  std::int64_t copies[2] = {kNoRow, kNoRow};
};

// A sequence that is not stepped.
struct SweptSequence {
  std::int64_t batch;  // the row of the tokens
  Range tokens;        // that it runs
  StateSource source;
  std::int64_t written;
  Snapshot snapshot;
};

struct PoolWork {
  StateCopies copies[2];  // by StatePart

  // For the gated kernels, whose blocks each take many sequences: those that are not stepped, in
  // order, and for each n up to N + 1 how many of them come before sequence n.
  SweptSequence* swept = nullptr;
  std::int64_t* swept_before = nullptr;

  // Of a sequence that reads row `read` of the pool.
  LINATTN_INLINE StateSource source_of(const Problem& problem, std::int64_t sequence,
                                       std::int64_t read) const {
    if (read == kNoRow) return {};
    return {read, {copies[kKv].row_of(problem, sequence), copies[kZ].row_of(problem, sequence)}};
  }

  LINATTN_INLINE HeadState first_state(const Problem& problem, const StateSource& source,
                                       StatePart part, int head) const {
    const bool is_copied = source.copies[part] != kNoRow;
    return HeadState::in(is_copied ? copies[part].rows : part_of(problem.initial, part),
                         is_copied ? source.copies[part] : source.read, head);
  }
};

// How a launch of the chunked kernels shares a sequence's state among blocks.
struct StateSharing {
  std::int64_t segment = 0;     // the tokens between two cuts, or 0 if no sequence is split
  bool splits_columns = false;  // of one output head
};

// Takes room for the copies that a step needs.
PoolWork plan_copies(const Problem& problem, StateSharing sharing, Workspace& workspace);

// Takes room for PoolWork::swept and PoolWork::swept_before.
void plan_swept(const Problem& problem, PoolWork& pool, Workspace& workspace);

// Fills all that `pool` has room for. It launches nothing if that is nothing.
void launch_open_pool(const Problem& problem, const PoolWork& pool, cudaStream_t stream);

}  // namespace linattn::cuda::attention
