#include "cuda/scan/kernels.cuh"
#include "scan/recurrences/gated.h"

namespace linattn::cuda::scan {

void run_gated(const Problem& problem, const Plan& plan, void* stream) {
  launch_passes<Gated>(problem, plan, stream);
}

}  // namespace linattn::cuda::scan
