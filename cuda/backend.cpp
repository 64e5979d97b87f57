// Plans a call and launches its passes.
#include "cuda/backend.h"

#include "cuda/launch.h"

namespace linattn::cuda {
namespace {

Device current_device() {
  if (const int major = device_attribute(cudaDevAttrComputeCapabilityMajor); major < 8) {
    throw std::runtime_error(
        "linattn needs a GPU of compute capability 8.0 (Ampere) or newer, got " +
        std::to_string(major) + "." +
        std::to_string(device_attribute(cudaDevAttrComputeCapabilityMinor)));
  }
  return {device_attribute(cudaDevAttrMultiProcessorCount),
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

// Splitting reads keys and values twice, so it aims no higher than two blocks per multiprocessor.
// The sum of a shorter segment than kMinSpan would outweigh its tokens.
Plan plan_for(const Problem& problem, const Device& device) {
  constexpr int kMinSpan = 256;
  constexpr int kLargestChunk = 64;
  return make_plan(problem, 2 * device.multiprocessors, kMinSpan, kLargestChunk);
}

}  // namespace

bool uses_tensor_cores(const Problem& problem) {
  const auto fits = [](int size) { return size % 8 == 0 && size <= 128; };
  return size_of(problem.dtype) == 2 && fits(problem.key_dim) && fits(problem.value_dim) &&
         problem.log_decay.width <= 1 && !problem.beta;
}

std::int64_t workspace_bytes(const Problem& problem) {
  const Device device = current_device();
  const Plan plan = plan_for(problem, device);
  return sums_bytes(problem, plan) +
         (uses_tensor_cores(problem) ? 0 : general_scratch_bytes(problem, plan, device));
}

void attend(const Problem& problem, std::byte* workspace, void* stream) {
  const Device device = current_device();
  auto* const queue = static_cast<cudaStream_t>(stream);
  Plan plan = plan_for(problem, device);
  attach_sums(problem, plan, workspace);
  run_passes(problem, plan, [&](Pass pass) {
    Work work{problem, plan, pass};
    if (only_sums(pass) && problem.log_decay) launch_sum_decay(work, queue);
    if (pass == Pass::kScan) {
      launch_scan(work, queue);
    } else if (pass == Pass::kClearTail) {
      launch_clear_tail(problem, device, queue);
    } else if (pass == Pass::kDecayGrad) {
      launch_decay_grad(work, queue);
    } else if (!uses_tensor_cores(problem)) {
      const int parts =
          problem.beta && (pass == Pass::kKeyGrad || pass == Pass::kQueryGrad) ? 2 : 1;
      for (; work.part < parts; ++work.part) {
        launch_general(work, device, workspace + sums_bytes(problem, plan), queue);
      }
    } else if (problem.dtype == DType::kBFloat16) {
      launch_on_tensor_cores<DType::kBFloat16>(work, queue);
    } else {
      launch_on_tensor_cores<DType::kFloat16>(work, queue);
    }
  });
}

void step(const Problem& problem, void* stream) {
  current_device();  // refuses an old one
  launch_step(problem, static_cast<cudaStream_t>(stream));
}

}  // namespace linattn::cuda
