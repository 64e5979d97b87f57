// Plans a call and launches its passes.
#include "cuda/attention/backend.h"

#include "attention/passes.h"
#include "cuda/attention/gated/passes.h"
#include "cuda/attention/gated/plan.h"
#include "cuda/attention/general/placement.h"
#include "cuda/attention/work.h"

namespace linattn::cuda::attention {
namespace {

bool is_fused(const Problem& problem) { return kernels_for(problem) == Kernels::kFused; }

bool is_gated(const Problem& problem) { return kernels_for(problem) == Kernels::kGated; }

bool fits_narrow_tiles(const Problem& problem) {
  return problem.key_dim <= 64 && problem.value_dim <= 64;
}

// Splitting reads keys and values twice, so it aims at no more blocks than run at once: two per
// multiprocessor, or one of the wide fused kernels, whose registers leave no room for more.
// The sum of a shorter segment than kMinSegment would outweigh its tokens.
Plan plan_for(const Problem& problem, const Device& device) {
  constexpr int kMinSegment = 256;
  constexpr int kLargestChunk = 64;
  const int resident = is_fused(problem) && !fits_narrow_tiles(problem) ? 1 : 2;
  return make_plan(problem, resident * device.multiprocessors, kMinSegment, kLargestChunk);
}

template <DType kDType>
auto fused_launcher(const Problem& problem) {
  return fits_narrow_tiles(problem) ? launch_fused<kDType, 64> : launch_fused<kDType, 128>;
}

// Calls launch(even role, odd role) for each launch of a pass that sweeps over tokens.
template <class Launch>
void for_each_launch(const Problem& problem, Pass pass, Launch launch) {
  using enum Role;
  if (pass == Pass::kSumQueries) {
    launch(kKeyGrad, kKeyGrad);
  } else if (pass == Pass::kQueryGrad) {
    launch(kQueryGrad, problem.grad.state_space.gate ? kOutput : kQueryGrad);
    if (erases(problem) && !problem.low_rank) launch(kErasureGrad, kErasureGrad);
  } else if (pass != Pass::kKeyGrad) {
    launch(kOutput, kOutput);
  } else if (erases(problem)) {  // then dk depends on dv
    launch(kValueGrad, kValueGrad);
    launch(kKeyGrad, kKeyGrad);
  } else {
    launch(kValueGrad, kKeyGrad);
  }
}

void launch_sweep(const Work& work, const Device& device, std::byte* scratch, cudaStream_t stream) {
  const Problem& problem = work.problem;
  if (!is_fused(problem)) {
    with_rule(problem, [&]<class Rule>(Rule) {
      (problem.dtype == DType::kFloat64
           ? launch_general<double, Rule>
           : launch_general<float, Rule>)(work, device, scratch, stream);
    });
  } else if (problem.dtype == DType::kBFloat16) {
    fused_launcher<DType::kBFloat16>(problem)(work, stream);
  } else {
    fused_launcher<DType::kFloat16>(problem)(work, stream);
  }
}

// Calls visit(rows, offset, bytes in a row) for the scratch of a backward pass, and returns its
// size.
template <class Visit>
std::int64_t lay_out_scratch(Problem& problem, Visit visit) {
  std::int64_t bytes = 0;
  if (!problem.backward) return bytes;
  for_each_scratch(problem, [&](Rows& rows, int width) {
    const std::int64_t row = width * size_of(state_dtype(problem.dtype));
    visit(rows, bytes, row);
    bytes +=
        round_up<std::int64_t>(problem.batch * problem.heads * problem.query_length * row, 256);
  });
  return bytes;
}

bool is_empty(const Problem& problem) { return problem.sequences * problem.heads == 0; }

PoolWork plan_pool(const Problem& problem, const Plan& plan, Workspace& workspace) {
  return plan_copies(problem, {.segment = plan.split.splits() ? plan.split.length : 0}, workspace);
}

std::int64_t attend_bytes(const Problem& problem) {
  const Device device = current_device();
  if (is_gated(problem)) return is_empty(problem) ? 0 : gated::workspace_bytes(problem, device);
  Problem swept = StateSpaceRule::for_passes(problem);
  const Plan plan = plan_for(swept, device);
  Workspace copies(std::nullopt);
  plan_pool(swept, plan, copies);
  return lay_out_scratch(swept, [](auto&&...) {}) + copies.bytes() + workspace_bytes(swept, plan) +
         (is_fused(swept) ? 0 : general_scratch_bytes(swept, plan, device));
}

}  // namespace

std::int64_t workspace_bytes(const Problem& problem) {
  return greater(attend_bytes(problem), raw_gate_share_bytes(problem));
}

int summed_heads(const Problem& problem) {
  return is_gated(problem) ? gated::plan_summed_heads(problem, current_device()) : 1;
}

std::int64_t skip_shares(const Problem& problem) {
  if (!is_gated(problem)) return span_shares(problem);
  return gated::Span::slots_in_row(problem, gated::format_of(problem).span());
}

void attend(const Problem& given, std::byte* workspace, void* stream) {
  const Device device = current_device();
  auto* const queue = static_cast<cudaStream_t>(stream);
  if (is_gated(given)) {
    if (!is_empty(given)) gated::attend(given, device, workspace, queue);
    if (given.offsets) launch_clear_tail(given, device, queue);
    return;
  }
  Problem problem = StateSpaceRule::for_passes(given);
  workspace += lay_out_scratch(problem, [&](Rows& rows, std::int64_t offset, std::int64_t row) {
    const std::int64_t head = problem.query_length * row;
    rows = {workspace + offset, problem.heads * head, head, row};
  });
  Plan plan = plan_for(problem, device);
  Workspace copies(workspace);
  const PoolWork pool = plan_pool(problem, plan, copies);
  workspace += copies.bytes();
  attach_workspace(problem, plan, workspace);
  std::byte* scratch = workspace + workspace_bytes(problem, plan);
  if (!is_empty(problem)) launch_open_pool(problem, pool, queue);
  run_passes(problem, plan, [&](Pass pass) {
    if (is_scan(pass)) return launch_scan({problem, plan, pass}, queue);
    if (pass == Pass::kDecayGrad) return launch_decay_grad({problem, plan, pass}, queue);
    if (pass == Pass::kClearTail) return launch_clear_tail(problem, device, queue);
    if (only_sums(pass) && problem.log_decay) launch_sum_decay({problem, plan, pass}, queue);
    for_each_launch(problem, pass, [&](Role even, Role odd) {
      launch_sweep({problem, plan, pass, even, odd, pool}, device, scratch, queue);
    });
  });
}

void step(const Problem& problem, void* stream) {
  current_device();  // refuses an old one
  launch_step(problem, static_cast<cudaStream_t>(stream));
}

}  // namespace linattn::cuda::attention
