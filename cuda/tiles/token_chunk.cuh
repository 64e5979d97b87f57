// Walks a range of tokens in chunks.
#pragma once

#include "base/sequences.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda {

// Up to kCapacity tokens of a range, in the order of a sweep: in reverse, row 0 is the latest
// token. Chunks past the last are empty.
template <int kCapacity>
struct TokenChunk {
  std::int64_t first;
  std::int64_t remaining;  // from the first on
  int direction;

  LINATTN_DEVICE static TokenChunk first_of(Range tokens, Sweep sweep) {
    return sweep == Sweep::kForward ? TokenChunk{tokens.begin, tokens.size(), 1}
                                    : TokenChunk{tokens.end - 1, tokens.size(), -1};
  }

  LINATTN_DEVICE TokenChunk next(int count = 1) const {
    return {token(count * kCapacity), remaining - count * kCapacity, direction};
  }

  LINATTN_DEVICE int size() const {
    return static_cast<int>(clamped<std::int64_t>(remaining, 0, kCapacity));
  }
  LINATTN_DEVICE std::int64_t token(int row) const { return first + direction * row; }
};

}  // namespace linattn::cuda
