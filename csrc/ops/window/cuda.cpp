#include "cuda/window/backend.h"
#include "ops/attention/operator.h"
#include "ops/window/adapter.h"
#include "ops/window/operator.h"
#include "ops/window/turned.h"

namespace linattn::ops::window {

void run(Call& call, const Cuda& device) {
  spoil_misplaced_features(static_cast<WindowCall&>(call));
  run_on(
      {[&](const Problem& problem, Pass pass) { cuda::window::run(problem, pass, device.stream); },
       [&](const Gather& gather) { cuda::window::run(gather, device.stream); },
       [&](Call& linear) { attention::run(linear, device); }, cuda::window::fits_tensor_cores,
       cuda::window::kRowAlignment},
      call);
}

}  // namespace linattn::ops::window
