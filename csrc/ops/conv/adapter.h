// Turns a checked call into a Problem and runs it, the same way for every device.
#pragma once

#include <functional>

#include "conv/problem.h"
#include "ops/call.h"

namespace linattn::ops::conv {

using linattn::conv::Problem;

struct Backend {
  std::function<void(const Problem& problem)> convolve;
  std::int64_t (*share_count)(const Problem& problem);
};

void run_on(const Backend& backend, const Call& call);

}  // namespace linattn::ops::conv
