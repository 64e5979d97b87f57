// Checks cu_seqlens and a step's indices on the device. The host cannot read them without waiting,
// so wrong ones give NaN where the CPU raises an error. The operators' own kernels take no part.
#pragma once

#include "base/pool.h"
#include "base/sequences.h"

namespace linattn::cuda::indices {

// A floating tensor to fill with NaN. Strides are in bytes, and unused dimensions have size 1.
struct Target {
  static constexpr int kRank = 4;

  std::byte* data = nullptr;
  std::int64_t sizes[kRank] = {1, 1, 1, 1};
  std::int64_t strides[kRank] = {};
  int element_bytes = 0;
};

struct Targets {
  static constexpr int kMost = 16;

  Target all[kMost];
  int count = 0;
};

// What a packed call runs on in place of the caller's indices.
struct Screened {
  std::int64_t* offsets = nullptr;
  std::int64_t* is_wrong = nullptr;  // one number, 0 or 1
  std::int64_t* slots = nullptr;     // for a step alone
};

// Before a packed call: copies the offsets, and the slots, which are 0, 1, 2, ... if absent. If the
// offsets do not rise from 0 to at most the length, every sequence becomes empty and skipped.
void screen_offsets(const Sequences& sequences, const Integers& slots, const Screened& screened,
                    void* stream);

// After a packed call other than a step: fills the results with NaN if `is_wrong` is set.
void spoil_results(const std::int64_t* is_wrong, const Targets& results, void* stream);

struct Step {
  Sequences sequences;
  Pool pool;
  const std::int64_t* has_wrong_offsets = nullptr;  // Screened::is_wrong, if the step is packed
  Target out;  // its first dimension is the batch, or the tokens if the step is packed
  Targets state = {};
};

// After a step: fills with NaN the output of each sequence with a fault of base/pool_faults.h, and
// the rows that it claims to write, in each part of the state. Wrong offsets spoil all of the
// output and none of the state.
void spoil_step(const Step& step, void* stream);

}  // namespace linattn::cuda::indices
