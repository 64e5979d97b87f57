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
  run_on({attend, step, cuda::attention::workspace_bytes, cuda::attention::kRowAlignment,
          cuda::attention::summed_heads, cuda::attention::skip_shares, finish_state_space},
         call);
}

}  // namespace linattn::ops::attention
