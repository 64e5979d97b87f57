// A matrix product in bfloat16 that the caller may lend to the kernels, as it lends threads. It is
// how they reach a matrix unit such as AMX.
#pragma once

#include <cstdint>

namespace linattn::cpu {

struct PairGemm {
  // A row-major matrix of 32-bit words. The stride is in words.
  struct Words {
    float* data;
    std::int64_t stride;
  };

  // sums = left * right, in float32. Each word of left, [rows, pairs], and of right,
  // [pairs, columns], holds two bfloat16 numbers that are neighbours along the summed index.
  // It is null if nothing is lent.
  void (*multiply)(int rows, int columns, int pairs, Words left, Words right, Words sums) = nullptr;
  // Frees the unit, once a thread has done a run of products.
  void (*release)() = nullptr;
};

}  // namespace linattn::cpu
