#include "cuda/norm/backend.h"
#include "ops/norm/adapter.h"
#include "ops/norm/operator.h"

namespace linattn::ops::norm {

void run(Call& call, const Cuda& device) {
  const auto normalize = [&](const Problem& problem) {
    cuda::norm::normalize(problem, device.stream);
  };
  run_on({.normalize = normalize, .share_count = cuda::norm::share_count, .sums_shares = true},
         call);
}

}  // namespace linattn::ops::norm
