#include "cpu/norm/backend.h"
#include "ops/norm/adapter.h"
#include "ops/norm/operator.h"

namespace linattn::ops::norm {

void run(Call& call, const Cpu& device) {
  const auto normalize = [&](const Problem& problem) {
    cpu::norm::normalize(problem, device.threads);
  };
  run_on({.normalize = normalize, .share_count = cpu::norm::share_count, .sums_shares = false},
         call);
}

}  // namespace linattn::ops::norm
