#include "cpu/conv/backend.h"
#include "ops/conv/adapter.h"
#include "ops/conv/operator.h"

namespace linattn::ops::conv {

void run(Call& call, const Cpu& device) {
  const auto convolve = [&](const Problem& problem) {
    cpu::conv::convolve(problem, device.threads);
  };
  run_on({convolve, cpu::conv::share_count}, call);
}

}  // namespace linattn::ops::conv
