// The diagonal scans on CUDA. They know nothing of torch: the caller lends them a stream.
// Calls go to the current device and never wait for it.
#pragma once

#include "scan/plan.h"

namespace linattn::cuda::scan {

using namespace linattn::scan;

Plan plan_for(const Problem& problem);

// A forward call, a step or a backward call, with the memory that its plan asks for. `stream` is a
// cudaStream_t.
void run(const Problem& problem, const Plan& plan, void* stream);

// The same for each kind.
void run_gated(const Problem& problem, const Plan& plan, void* stream);
void run_selective(const Problem& problem, const Plan& plan, void* stream);
void run_rwkv4(const Problem& problem, const Plan& plan, void* stream);

}  // namespace linattn::cuda::scan
