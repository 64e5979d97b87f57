// Spreads a call over threads.
#include "cpu/linear/backend.h"

namespace linattn::cpu::linear {

void multiply(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  constexpr std::int64_t kProductsPerThread = 1 << 15;
  constexpr std::int64_t kTasksPerThread = 4;
  const std::int64_t products = problem.rows * problem.inputs * problem.outputs;
  const auto workers = clamped<std::int64_t>(products / kProductsPerThread, 1, threads.count);
  const std::int64_t stream = outputs_per_stream(problem);
  const auto band = clamped<std::int64_t>(stream / (kTasksPerThread * workers), 1, kBand);
  share_tasks(threads, static_cast<int>(workers), ceil_div(stream, band),
              [&](Queue& queue) { kernels.multiply(problem, static_cast<int>(band), queue); });
}

}  // namespace linattn::cpu::linear
