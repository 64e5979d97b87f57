#include "ops/indices.h"

#include <algorithm>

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

void refuse_wrong_slots(const Pool& pool, std::int64_t sequences) {
  c10::SmallVector<std::int64_t, 64> used;
  for (std::int64_t b = 0; b < sequences; ++b) {
    const std::int64_t slot = pool.slots[b];
    LINATTN_REQUIRE(slot < pool.rows, "slots must be below the state's ", pool.rows, " rows, got ",
                    slot);
    if (slot >= 0) used.push_back(slot);
  }
  std::ranges::sort(used);
  const auto* repeated = std::ranges::adjacent_find(used);
  LINATTN_REQUIRE(repeated == used.end(), "slots must not repeat, got ", *repeated, " twice");
}

}  // namespace

Sequences sequences_of(const Call& call) {
  const Operator& op = *call.signature->op;
  if (!op.offsets || !op.offsets(call).defined()) return {};
  return {view_integers(op.offsets(call)), op.offsets(call).size(0) - 1,
          op.first_tensor(call).size(op.table.token_dim)};
}

Pool pool_of(const Call& call) {
  if (call.form != Form::kStep || as_recurrent(call) == nullptr) return {};
  const auto state = std::ranges::find_if(call.signature->op->table.arguments, &Argument::is_state);
  return as_recurrent(call)->pool(std::get<TensorMember>(state->member)(call));
}

void refuse_wrong_indices(const Call& call) {
  if (const Sequences sequences = sequences_of(call); sequences.offsets)
    refuse_wrong_offsets(sequences);
  if (const Pool pool = pool_of(call); pool.slots)
    refuse_wrong_slots(pool, as_recurrent(call)->count_sequences());
}

}  // namespace linattn::ops
