#include "cuda/scan/backend.h"
#include "ops/scan/adapter.h"
#include "ops/scan/operator.h"

namespace linattn::ops::scan {

void run(Call& call, const Cuda& device) {
  const auto run_plan = [&](const Problem& problem, const Plan& plan) {
    cuda::scan::run(problem, plan, device.stream);
  };
  run_on({cuda::scan::plan_for, run_plan}, call);
}

}  // namespace linattn::ops::scan
