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

// What run_on() does with more than kMaxTaps taps.
struct ConvCall;
void run_wide(const Backend& backend, const ConvCall& call);

}  // namespace linattn::ops::conv
