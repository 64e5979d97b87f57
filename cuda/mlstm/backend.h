// The mLSTM's gates and divisor on CUDA. They know nothing of torch: the caller lends a stream.
// Calls go to the current device and never wait for it.
#pragma once

#include "mlstm/problem.h"

namespace linattn::cuda::mlstm {

using namespace linattn::mlstm;

// A forward or a backward call, in one launch. `stream` is a cudaStream_t.
void run(const GatesProblem& problem, void* stream);
void run(const DivisorProblem& problem, void* stream);

}  // namespace linattn::cuda::mlstm
