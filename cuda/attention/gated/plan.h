// How a call on the gated kernels is divided among blocks.
#pragma once

#include "cuda/attention/gated/work.h"

namespace linattn::cuda::attention::gated {

// The segments with which the sweeps should end soonest.
Segments plan_segments(const Problem& problem, const Device& device);

// Over how many neighbouring output heads a block of the gradients' kernel should sum dq and dk.
int plan_summed_heads(const Problem& problem, const Device& device);

}  // namespace linattn::cuda::attention::gated
