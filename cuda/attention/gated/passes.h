// The launches of a call on the gated kernels, but for the one that clears the tail.
#pragma once

#include "cuda/attention/gated/work.h"

namespace linattn::cuda::attention::gated {

// Both take a problem with at least one sequence and one head.
std::int64_t workspace_bytes(const Problem& problem, const Device& device);
void attend(const Problem& problem, const Device& device, std::byte* workspace,
            cudaStream_t stream);

}  // namespace linattn::cuda::attention::gated
