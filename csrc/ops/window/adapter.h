// Turns a checked call into the passes of its softmax part and a call of linear attention, and runs
// them, the same way for every device.
#pragma once

#include <functional>

#include "ops/call.h"
#include "window/gather.h"

namespace linattn::ops::window {

using linattn::window::Gather;
using linattn::window::Pass;
using linattn::window::Problem;

struct Backend {
  std::function<void(const Problem& problem, Pass pass)> pass;
  std::function<void(const Gather& gather)> gather;
  std::function<void(Call& call)> linear_attention;
  // Whether the passes want the state's keys and values in the tokens' dtype. May be null.
  bool (*rounds_state)(const Problem& problem) = nullptr;
  int row_alignment = 1;  // in bytes, of the tokens and the state's rows
};

void run_on(const Backend& backend, const Call& call);

}  // namespace linattn::ops::window
