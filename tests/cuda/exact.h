// What the tests of cuda/tiles share. They run on a GPU or in the emulator, need no test framework,
// and compare with scalar arithmetic. The operands are small integers, so every result is exact.
#pragma once

#include <cstdio>

#include "on_device.h"

namespace linattn::cuda {

inline int number(int row, int column, int seed) {
  return (row * row * seed + column * 7 + row * column) % 5 - 2;
}

template <class Term>
int sum_of(int count, Term term) {
  int sum = 0;
  for (int i = 0; i < count; ++i) sum += term(i);
  return sum;
}

inline int report(const char* name, int wrong) {
  std::printf("%-36s %s\n", name, wrong == 0 ? "is exact" : "IS WRONG");
  return wrong;
}

}  // namespace linattn::cuda
