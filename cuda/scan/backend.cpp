#include "cuda/scan/backend.h"

#include <stdexcept>

namespace linattn::cuda::scan {

Plan plan_for(const Problem& /*problem*/) {
  throw std::runtime_error("linattn: the diagonal scans have no CUDA kernels");
}

void run(const Problem& /*problem*/, const Plan& /*plan*/, void* /*stream*/) {}

}  // namespace linattn::cuda::scan
