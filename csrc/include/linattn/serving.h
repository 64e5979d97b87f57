// What a step may do with a pool of states, beyond updating the rows that `slots` names.
// docs/serving.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

namespace linattn {

// Only steps take these. Each tensor is int32 or int64 [N], and an undefined one means none. New
// members are only ever added at the end.
struct Serving {
  at::Tensor read_slots = {};      // the row that a sequence starts from; negative is empty
  at::Tensor snapshot_at = {};     // its state after this many of the call's tokens
  at::Tensor snapshot_slots = {};  // is also written to this row; negative is none
  at::Tensor accepted = {};        // runs only this many tokens, and returns an output without any
  bool dry_run = false;            // returns the output, and writes no state
};

}  // namespace linattn
