// The passes that a call is made of. Each back end supplies all of them.
#pragma once

#include "base/sequences.h"

namespace linattn::attention {

enum class Pass : std::uint8_t {
  kSumKeys,      // each segment's (S, z) into the workspace
  kSumQueries,   // each segment's gradient of (S, z) into the workspace
  kScanKeys,     // running totals of each sequence's kSumKeys entries, in place
  kScanQueries,  // the same for kSumQueries
  kOutput,       // the output, the final state and the centre
  kResiduals,    // the forward recurrence again, for what an erasing rule wrote
  kQueryGrad,    // the gradient of the query, and the token weights
  kKeyGrad,      // the gradients of the key, the value and the initial state
  kDecayGrad,    // the gradient of log_decay, from the terms that those two leave
  kClearTail,    // zeros for the tokens past the last packed sequence
};

LINATTN_INLINE constexpr bool only_sums(Pass pass) {
  return pass == Pass::kSumKeys || pass == Pass::kSumQueries;
}

LINATTN_INLINE constexpr bool is_scan(Pass pass) {
  return pass == Pass::kScanKeys || pass == Pass::kScanQueries;
}

LINATTN_INLINE constexpr Sweep sweep_of(Pass pass) {
  const bool reverse =
      pass == Pass::kSumQueries || pass == Pass::kScanQueries || pass == Pass::kKeyGrad;
  return reverse ? Sweep::kReverse : Sweep::kForward;
}

}  // namespace linattn::attention
