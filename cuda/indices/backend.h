// Checks cu_seqlens and slots on the device. The host cannot read them without waiting, so wrong
// ones give NaN where the CPU raises an error. The operators' own kernels take no part in this.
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

// Before a packed call. `screened` has room for the offsets and one more number. It gets a copy of
// the offsets, and then 0. If they do not rise from 0 to at most the length, it gets zeros, so that
// every sequence is empty, and then 1.
void screen_offsets(const Sequences& sequences, std::int64_t* screened, void* stream);

// After that call: fills the results with NaN if `is_wrong`, the last of those numbers, is set.
void spoil_results(const std::int64_t* is_wrong, const Targets& results, void* stream);

// After a step on `sequences` tokens: fills with NaN the output of each sequence whose slot is
// repeated or too large, and a repeated slot's row of each part of the state.
void spoil_rows(const Pool& pool, std::int64_t sequences, const Target& out, const Targets& state,
                void* stream);

}  // namespace linattn::cuda::indices
