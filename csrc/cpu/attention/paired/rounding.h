// Decides which operands of a chunk may be rounded to bfloat16 under a rule that erases.
// docs/numerics.md gives the reasons. Each test fails on a NaN.
#pragma once

#include "cpu/attention/products.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A token's gain, beta |k|^2, is the share of the state along its key that it erases. It adds
// rounding errors in proportion to gain^2, and removes earlier ones in proportion to
// gain (2 - gain). Up to this gain, the errors settle near two roundings of the state.
inline constexpr float kMostGain = 1.25F;

// The number of tokens before the first whose gain lets errors pile up.
inline int count_damping(Vec<float> gains) {
  int count = 0;
  while (count < kChunk && gains[count] >= 0 && gains[count] <= kMostGain) ++count;
  return count;
}

// Whether a chunk's keys are so unlike that their writes do not cancel each other. `gram` holds
// their dot products. A single key gives no evidence of that.
inline bool are_unlike(View<float> gram, const float* betas, Vec<float> gains) {
  constexpr float kMostOverlap = 0.1F;  // the mean of two gains times their keys' squared cosine
  Vec<float> overlaps{};
  each<kChunk>([&](int j) LINATTN_LAMBDA {
    const Vec<float> dots = load(gram[j]);
    overlaps += lane_numbers<float>() > float(j) ? dots * betas[j] * dots : Vec<float>{};
  });
  const float count = sum_lanes<float>(gains > 0 ? splat(1.0F) : Vec<float>{});
  return sum_lanes<float>(overlaps * load(betas)) < kMostOverlap * count * (count - 1) / 2;
}

// Whether at least half of what a chunk's queries write into dS outlasts the chunk's keys.
// dots[j][i] is key j times query i.
inline bool outlast_keys(const TokenRows<float>& queries, View<float> dots, const float* betas,
                         Vec<float> gains) {
  float sizes[kChunk];
  dot_rows<float>(queries, queries, queries.columns, sizes);
  const Vec<float> shares = load(betas) * (2 - gains);
  Vec<float> erased{};
  each<kChunk>([&](int j) LINATTN_LAMBDA {
    const Vec<float> row = load(dots[j]);
    erased += lane_numbers<float>() >= float(j) ? row * shares[j] * row : Vec<float>{};
  });
  return 2 * sum_lanes<float>(erased) < sum_lanes<float>(load(sizes));
}

// Whether what a chunk has read from a rounded state, less any `targets`, is at least half as large
// as readers in random directions would read. The rounding error is always of that size's order.
inline bool stands_out(View<float> read, int columns, const TokenRows<float>* targets,
                       float expected_squares) {
  constexpr int kChains = 8;
  Vec<float> squares[kChains] = {};
  for (int c = 0; c < columns; c += kLanes<float>) {
    each<kChunk>([&](int i) LINATTN_LAMBDA {
      const Vec<float> x = load(read[i] + c) - (targets ? load((*targets)[i] + c) : Vec<float>{});
      squares[i % kChains] += x * x;
    });
  }
  for (int i = 1; i < kChains; ++i) squares[0] += squares[i];
  return 4 * sum_lanes<float>(squares[0]) > expected_squares;
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
