#include "cpu/window/backend.h"
#include "ops/attention/operator.h"
#include "ops/window/adapter.h"
#include "ops/window/operator.h"
#include "ops/window/turned.h"

namespace linattn::ops::window {

void run(Call& call, const Cpu& device) {
  refuse_misplaced_features(static_cast<const WindowCall&>(call));
  run_on(
      {[&](const Problem& problem, Pass pass) { cpu::window::run(problem, pass, device.threads); },
       [&](const Gather& gather) { cpu::window::run(gather, device.threads); },
       [&](Call& linear) { attention::run(linear, device); }},
      call);
}

}  // namespace linattn::ops::window
