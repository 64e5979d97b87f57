// Turns a checked call into a Problem and runs it, the same way for every device.
#pragma once

#include <functional>

#include "norm/problem.h"
#include "ops/call.h"

namespace linattn::ops::norm {

using linattn::norm::Problem;

struct Backend {
  std::function<void(const Problem& problem)> normalize;
  std::int64_t (*share_count)(const Problem& problem);
  bool sums_shares;  // into the weight's gradient; otherwise the adapter does
};

void run_on(const Backend& backend, const Call& call);

}  // namespace linattn::ops::norm
