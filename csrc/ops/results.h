// The shapes and strides of results. Real and Meta kernels both allocate here, so they agree.
#pragma once

#include "ops/check.h"

namespace linattn::ops {

// The positions in Results.
inline constexpr int kOut = 0, kKv = 1, kZ = 2, kCentre = 3;
inline constexpr int kQueryGrad = 0, kKeyGrad = 1, kValueGrad = 2, kKvGrad = 3, kZGrad = 4,
                     kDecayGrad = 5, kBetaGrad = 6;

// Uninitialised, in the order of the operator's schema.
Results allocate_results(const Call& call, const Checked& checked);

}  // namespace linattn::ops
