// The sizes of the matrices in packs.cuh, which launchers need too.
#pragma once

#include "base/portability.h"

namespace linattn::cuda {

inline constexpr int kPackBytes = 16;
inline constexpr int kPanelRows = 16;

// In packs. With an odd stride, both a row and a column of packs spread over all banks.
inline constexpr int kPanelStride = kPanelRows + 1;
LINATTN_INLINE constexpr int odd_stride(int packs) { return packs | 1; }

// Rows are padded with zeros to whole packs.
LINATTN_INLINE constexpr int packs_in(int width, int element_bytes) {
  return ceil_div(width * element_bytes, kPackBytes);
}

}  // namespace linattn::cuda
