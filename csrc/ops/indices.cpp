#include "ops/indices.h"

#include <algorithm>

#include "base/pool_faults.h"
#include "ops/check.h"
#include "ops/serving.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops {
namespace {

void refuse_wrong_offsets(const Sequences& sequences) {
  const Integers& offsets = sequences.offsets;
  LINATTN_REQUIRE(offsets[0] == 0, "cu_seqlens must start at 0, got ", offsets[0]);
  for (std::int64_t n = 1; n <= sequences.count; ++n) {
    LINATTN_REQUIRE(offsets[n] >= offsets[n - 1], "cu_seqlens must not decrease, got ", offsets[n],
                    " after ", offsets[n - 1]);
  }
  LINATTN_REQUIRE(offsets[sequences.count] <= sequences.length,
                  "cu_seqlens must end at or before the length, ", sequences.length, ", got ",
                  offsets[sequences.count]);
}

// Names the index for which Pool::rows_of skips sequence n.
void refuse_out_of_range(const Pool& pool, std::int64_t n, std::int64_t length) {
  const auto check_row = [&](const char* name, const Integers& rows) {
    LINATTN_REQUIRE(!rows || rows[n] < pool.rows, name, " must be below the state's ", pool.rows,
                    " rows, got ", rows[n], " for sequence ", n);
  };
  check_row("slots", pool.slots);
  check_row("read_slots", pool.read_slots);
  const std::int64_t tokens = pool.accepted ? pool.accepted[n] : length;
  LINATTN_REQUIRE(0 <= tokens && tokens <= length, "accepted must be from 0 to the length, ",
                  length, ", got ", tokens, " for sequence ", n);
  LINATTN_REQUIRE(pool.snapshot_at[n] <= tokens, "snapshot_at must be at most ",
                  pool.accepted ? "accepted, " : "the length, ", tokens, ", got ",
                  pool.snapshot_at[n], " for sequence ", n);
  check_row("snapshot_slots", pool.snapshot_slots);
}

struct WrittenRow {
  std::int64_t row;
  bool is_snapshot;
  std::int64_t sequence;

  auto operator<=>(const WrittenRow&) const = default;
};

using WrittenRows = c10::SmallVector<WrittenRow, 64>;  // sorted

void refuse_repeated_rows(const WrittenRows& written) {
  const auto* first = std::ranges::adjacent_find(written, {}, &WrittenRow::row);
  if (first == written.end()) return;
  const WrittenRow& second = first[1];
  LINATTN_REQUIRE(first->is_snapshot != second.is_snapshot,
                  second.is_snapshot ? "snapshot_slots" : "slots", " must not repeat, got ",
                  second.row, " twice");
  LINATTN_REQUIRE(false, "snapshot_slots must not name a row that gets a final state, got ",
                  second.row, " for sequence ", second.sequence, ", which is the slot of sequence ",
                  first->sequence);
}

void refuse_disturbed_read(const WrittenRows& written, std::int64_t n, std::int64_t read) {
  const auto* writer = std::ranges::lower_bound(written, read, {}, &WrittenRow::row);
  LINATTN_REQUIRE(writer == written.end() || writer->row != read || writer->sequence == n,
                  "read_slots must not name a row that another sequence writes, got ", read,
                  " for sequence ", n, ", which is the ",
                  writer->is_snapshot ? "snapshot slot" : "slot", " of sequence ",
                  writer->sequence);
}

// Finds by sorting the conflicts that a GPU finds by comparing all pairs of Claims.
void refuse_wrong_rows(const Pool& pool, const Sequences& sequences) {
  WrittenRows written;
  for (std::int64_t n = 0; n < sequences.count; ++n) {
    const Claims claims = claims_of(pool, sequences, n);
    if (claims.is_out_of_range) refuse_out_of_range(pool, n, sequence_tokens(sequences, n).size());
    if (claims.written != kNoRow) written.push_back({claims.written, false, n});
    if (claims.snapshot != kNoRow) written.push_back({claims.snapshot, true, n});
  }
  std::ranges::sort(written);
  refuse_repeated_rows(written);
  for (std::int64_t n = 0; pool.read_slots && n < sequences.count; ++n)
    refuse_disturbed_read(written, n, claims_of(pool, sequences, n).read);
}

}  // namespace

Sequences sequences_of(const Call& call) {
  const Operator& op = *call.signature->op;
  if (!op.offsets) return {};
  const at::Tensor& offsets = op.offsets(call);
  const at::Tensor& tokens = op.first_tensor(call);
  return {view_integers(offsets), offsets.defined() ? offsets.size(0) - 1 : tokens.size(0),
          tokens.size(op.table.token_dim)};
}

Pool pool_of(const Call& call) {
  if (call.form != Form::kStep || as_recurrent(call) == nullptr) return {};
  const auto state = std::ranges::find_if(call.signature->op->table.arguments, &Argument::is_state);
  return as_recurrent(call)->pool(std::get<TensorMember>(state->member)(call));
}

void refuse_wrong_indices(const Call& call) {
  const Sequences sequences = sequences_of(call);
  if (sequences.offsets) refuse_wrong_offsets(sequences);
  if (const Pool pool = pool_of(call); has_indices(pool)) refuse_wrong_rows(pool, sequences);
}

}  // namespace linattn::ops
