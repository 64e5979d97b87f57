#include "cpu/scan/backend.h"
#include "ops/scan/adapter.h"
#include "ops/scan/operator.h"

namespace linattn::ops::scan {

void run(Call& call, const Cpu& device) {
  const auto plan_for = [&](const Problem& problem) {
    return cpu::scan::plan_for(problem, device.threads.count);
  };
  const auto run_plan = [&](const Problem& problem, const Plan& plan) {
    cpu::scan::run(problem, plan, device.threads);
  };
  run_on({plan_for, run_plan}, call);
}

}  // namespace linattn::ops::scan
