#include "cuda/attention/backend.h"
#include "ops/attention/adapter.h"
#include "ops/attention/operator.h"

namespace linattn::ops::attention {

void run(Call& call, const Cuda& device) {
  const auto attend = [&](const Problem& problem, std::byte* workspace) {
    cuda::attention::attend(problem, workspace, device.stream);
  };
  const auto step = [&](const Problem& problem) { cuda::attention::step(problem, device.stream); };
  const auto finish_state_space = [&](const Problem& problem, const StateSpaceTotals& totals) {
    cuda::attention::finish_state_space(problem, totals, device.stream);
  };
  const auto finish_raw_gates = [&](const Problem& problem, const RawGateTotals& totals,
                                    std::byte* workspace) {
    cuda::attention::finish_raw_gates(problem, totals, workspace, device.stream);
  };
  const auto run_shift = [&](const Problem& problem, const Shift& shift, ShiftPass pass) {
    cuda::attention::run_shift(problem, shift, pass, device.stream);
  };
  run_on({.attend = attend,
          .step = step,
          .most_steps = cuda::attention::most_steps,
          .workspace_bytes = cuda::attention::workspace_bytes,
          .row_alignment = cuda::attention::kRowAlignment,
          .summed_heads = cuda::attention::summed_heads,
          .skip_shares = cuda::attention::skip_shares,
          .finish_state_space = finish_state_space,
          .finish_raw_gates = finish_raw_gates,
          .run_shift = run_shift},
         call);
}

}  // namespace linattn::ops::attention
