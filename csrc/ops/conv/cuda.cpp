#include "cuda/conv/backend.h"
#include "ops/conv/adapter.h"
#include "ops/conv/operator.h"

namespace linattn::ops::conv {

void run(Call& call, const Cuda& device) {
  const auto convolve = [&](const Problem& problem) {
    cuda::conv::convolve(problem, device.stream);
  };
  run_on({convolve, cuda::conv::share_count}, call);
}

}  // namespace linattn::ops::conv
