#include "cuda/scan/kernels.cuh"
#include "scan/recurrences/selective.h"

namespace linattn::cuda::scan {

void run_selective(const Problem& problem, const Plan& plan, void* stream) {
  launch_passes<Selective>(problem, plan, stream);
}

}  // namespace linattn::cuda::scan
