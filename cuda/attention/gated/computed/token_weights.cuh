// The normaliser in a backward pass, from the sums that the forward sweep leaves in Work::dots.
#pragma once

#include "attention/normalizer.h"
#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

// The gradient of a token's score with a value v is weight (v . d(out) + bias).
struct QuotientWeights {
  float weight = 0;
  float bias = 0;

  // `all_dots` are Work::dots. The token must exist.
  LINATTN_DEVICE static QuotientWeights of(const Problem& problem, const Rows& all_dots,
                                           std::int64_t batch, int head, std::int64_t token) {
    const float* dots = all_dots.at<float>(batch, head, token);
    const int tiles = value_tiles(problem.value_dim);
    float grad_dot_numerator = 0;
    for (int tile = 0; tile < tiles; ++tile) grad_dot_numerator += dots[tile];
    const float weight = output_weight<float>(problem, dots[tiles]);
    const Blend<float> blend = blend_of<float>(problem, batch, head, token);
    const float blended = weight * blend.share;
    return {blended, blended == 0 ? 0 : -weight * grad_dot_numerator - blend.offset};
  }
};

}  // namespace linattn::cuda::attention::gated
