#include "cuda/scan/kernels.cuh"
#include "scan/recurrences/rwkv4.h"

namespace linattn::cuda::scan {

void run_rwkv4(const Problem& problem, const Plan& plan, void* stream) {
  launch_passes<Rwkv4>(problem, plan, stream);
}

}  // namespace linattn::cuda::scan
