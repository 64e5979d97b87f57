// Plans a call and launches its passes.
#include "cuda/attention/backend.h"

#include "attention/passes.h"
#include "cuda/attention/general/placement.h"
#include "cuda/attention/work.h"

namespace linattn::cuda::attention {
namespace {

bool fits_narrow_tiles(const Problem& problem) {
  return problem.key_dim <= 64 && problem.value_dim <= 64;
}

// Splitting reads keys and values twice, so it aims at no more blocks than run at once: two per
// multiprocessor, or one of the wide tensor-core kernels, whose registers leave no room for more.
// The sum of a shorter segment than kMinSegment would outweigh its tokens.
Plan plan_for(const Problem& problem, const Device& device) {
  constexpr int kMinSegment = 256;
  constexpr int kLargestChunk = 64;
  const int resident = uses_tensor_cores(problem) && !fits_narrow_tiles(problem) ? 1 : 2;
  return make_plan(problem, resident * device.multiprocessors, kMinSegment, kLargestChunk);
}

template <DType kDType>
auto tensor_core_launcher(const Problem& problem) {
  return fits_narrow_tiles(problem) ? launch_on_tensor_cores<kDType, 64>
                                    : launch_on_tensor_cores<kDType, 128>;
}

// Calls launch(even role, odd role) for each launch of a pass that sweeps over tokens.
template <class Launch>
void for_each_launch(const Problem& problem, Pass pass, Launch launch) {
  using enum Role;
  if (pass == Pass::kSumQueries) {
    launch(kKeyGrad, kKeyGrad);
  } else if (pass == Pass::kQueryGrad) {
    launch(kQueryGrad, kQueryGrad);
    if (erases(problem)) launch(kErasureGrad, kErasureGrad);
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
  if (!uses_tensor_cores(problem)) {
    with_rule(problem, [&]<class Rule>(Rule) {
      (problem.dtype == DType::kFloat64
           ? launch_general<double, Rule>
           : launch_general<float, Rule>)(work, device, scratch, stream);
    });
  } else if (problem.dtype == DType::kBFloat16) {
    tensor_core_launcher<DType::kBFloat16>(problem)(work, stream);
  } else {
    tensor_core_launcher<DType::kFloat16>(problem)(work, stream);
  }
}

}  // namespace

bool uses_tensor_cores(const Problem& problem) {
  const auto fits = [](int size) { return size % 8 == 0 && size <= 128; };
  return size_of(problem.dtype) == 2 && fits(problem.key_dim) && fits(problem.value_dim) &&
         !problem.log_decay && !erases(problem);
}

std::int64_t workspace_bytes(const Problem& problem) {
  const Device device = current_device();
  const Plan plan = plan_for(problem, device);
  return workspace_bytes(problem, plan) +
         (uses_tensor_cores(problem) ? 0 : general_scratch_bytes(problem, plan, device));
}

void attend(const Problem& problem, std::byte* workspace, void* stream) {
  const Device device = current_device();
  auto* const queue = static_cast<cudaStream_t>(stream);
  Plan plan = plan_for(problem, device);
  attach_workspace(problem, plan, workspace);
  std::byte* scratch = workspace + workspace_bytes(problem, plan);
  run_passes(problem, plan, [&](Pass pass) {
    if (is_scan(pass)) return launch_scan({problem, plan, pass}, queue);
    if (pass == Pass::kDecayGrad) return launch_decay_grad({problem, plan, pass}, queue);
    if (pass == Pass::kClearTail) return launch_clear_tail(problem, device, queue);
    if (only_sums(pass) && problem.log_decay) launch_sum_decay({problem, plan, pass}, queue);
    for_each_launch(problem, pass, [&](Role even, Role odd) {
      launch_sweep({problem, plan, pass, even, odd}, device, scratch, queue);
    });
  });
}

void step(const Problem& problem, void* stream) {
  current_device();  // refuses an old one
  launch_step(problem, static_cast<cudaStream_t>(stream));
}

}  // namespace linattn::cuda::attention
