// The sums of many vectors' lanes, formed side by side.
#pragma once

#include "cpu/tiles/simd.h"

namespace linattn::cpu::LINATTN_ISA {

// Adds up kCount of the rows, every (kLanes / kCount)-th, until each has kLanes / kCount lanes.
template <class T, int kCount>
LINATTN_INLINE Vec<T> folded(const Vec<T>* rows) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    constexpr int kN = kLanes<T>;
    constexpr int kStep = kN / kCount;
    const Vec<T> a = folded<T, kCount / 2>(rows);
    const Vec<T> b = folded<T, kCount / 2>(rows + kStep);
    return shuffle<T>(a, b, [](int i) { return (i & kStep) != 0 ? kN + i : i; }) +
           shuffle<T>(a, b, [](int i) { return (i & kStep) != 0 ? kN + i - kStep : i + kStep; });
  }
}

// sums[r] = the sum of rows[r]'s lanes. Both are filled with zeros to a multiple of kLanes.
template <class T>
__attribute__((noinline)) void sum_rows(Vec<T>* rows, int count, T* sums) {
  for (int r = count; r % kLanes<T> != 0; ++r) rows[r] = Vec<T>{};
  for (int r = 0; r < count; r += kLanes<T>) store(sums + r, folded<T, kLanes<T>>(rows + r));
}

}  // namespace linattn::cpu::LINATTN_ISA
