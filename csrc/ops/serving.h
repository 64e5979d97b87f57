// What the calls of all operators with a state share: their sequences, and a step's use of a pool.
#pragma once

#include "base/pool.h"
#include "ops/table.h"

namespace linattn::ops {

struct RecurrentCall : Call {
  at::Tensor cu_seqlens;
  at::Tensor slots, read_slots, snapshot_at, snapshot_slots, accepted;  // of a step
  bool dry_run = false;

  // Checks the dtypes and shapes of the members above. Returns the rows that the state must have:
  // its own if there are slots, and otherwise one for each sequence.
  c10::SymInt check_sequences(const c10::SymInt& batch, const at::Tensor& state) const;

  // The rest is for kernels, after check().
  std::int64_t count_sequences() const;
  Pool pool(const at::Tensor& state) const;
};

// Null for an operator without a state.
const RecurrentCall* as_recurrent(const Call& call);

// An operator's own arguments, and then those that every step has after `slots`.
std::vector<Argument> with_serving(std::vector<Argument> own);

// Refuses a step's state unless it has `state_dtype`, or half precision in place of float32.
void check_pool_dtype(const char* name, const at::Tensor& state, at::ScalarType state_dtype);

}  // namespace linattn::ops
