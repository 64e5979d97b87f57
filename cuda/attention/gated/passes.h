// The launches of a call on the gated kernels, but for the one that clears the tail.
#pragma once

#include <functional>

#include "cuda/attention/gated/plan.h"

namespace linattn::cuda::attention::gated {

// Chooses the segments. Tests pass their own, to put cuts into short calls.
using Planner = std::function<Segments(const Problem&, const Device&)>;

// Both take a problem with at least one sequence and one head.
std::int64_t workspace_bytes(const Problem& problem, const Device& device,
                             const Planner& plan = plan_segments);
void attend(const Problem& problem, const Device& device, std::byte* workspace, cudaStream_t stream,
            const Planner& plan = plan_segments);

}  // namespace linattn::cuda::attention::gated
