// Turns a checked call into a Problem and runs it, the same way for every device.
#pragma once

#include <functional>

#include "ops/call.h"
#include "scan/plan.h"

namespace linattn::ops::scan {

using linattn::scan::Plan, linattn::scan::Problem;

struct Backend {
  std::function<Plan(const Problem& problem)> plan_for;
  std::function<void(const Problem& problem, const Plan& plan)> run;
};

void run_on(const Backend& backend, const Call& call);

}  // namespace linattn::ops::scan
