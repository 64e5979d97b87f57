// The sizes of block_product.cuh's matrices, which launchers need too.
#pragma once

#include "base/portability.h"

namespace linattn::cuda {

// Sizes are padded with zeros to a multiple of the largest block that a thread sums.
LINATTN_INLINE constexpr int padded(int size) { return round_up(size, 4); }

// With an odd stride a column spreads over all banks.
LINATTN_INLINE constexpr int odd_stride(int columns) { return padded(columns) + 1; }

}  // namespace linattn::cuda
