// Chooses the kernels of a pass.
#include "cuda/window/launchers.h"

namespace linattn::cuda::window {

bool fits_tensor_cores(const Problem& problem) {
  const auto fits = [](int width) { return width <= kWidestForTensorCores && width % 8 == 0; };
  return size_of(problem.dtype) == 2 && fits(problem.key.width) && fits(problem.value.width);
}

void run(const Problem& problem, Pass pass, void* stream) {
  current_device();  // refuses an old one
  auto* const queue = static_cast<cudaStream_t>(stream);
  if (pass == Pass::kDeltas) {
    launch_deltas(problem, queue);
  } else if (pass == Pass::kStep || pass == Pass::kAdvance) {
    if (pass == Pass::kStep) launch_general(problem, Pass::kOutput, queue);
    launch_advance(problem, queue);
  } else if (!fits_tensor_cores(problem) || problem.key.state_dtype != problem.dtype) {
    launch_general(problem, pass, queue);
  } else if (problem.dtype == DType::kBFloat16) {
    launch_tensor_cores<DType::kBFloat16>(problem, pass, queue);
  } else {
    launch_tensor_cores<DType::kFloat16>(problem, pass, queue);
  }
}

void run(const Gather& gather, void* stream) {
  current_device();
  launch_gather(gather, static_cast<cudaStream_t>(stream));
}

}  // namespace linattn::cuda::window
