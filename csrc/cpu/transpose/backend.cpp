// Spreads a copy over threads.
#include "cpu/transpose/backend.h"

#include "cpu/transpose/kernels.h"

namespace linattn::cpu::transpose {

void copy(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  constexpr std::int64_t kElementsPerThread = 1 << 15;
  const std::int64_t matrices = problem.batch * problem.heads;
  const auto workers = clamped<std::int64_t>(
      matrices * problem.rows * problem.columns / kElementsPerThread, 1, threads.count);
  share_tasks(threads, static_cast<int>(workers),
              matrices * Blocks{problem.rows}.count() * Blocks{problem.columns}.count(),
              [&](Queue& queue) { kernels.copy(problem, queue); });
}

}  // namespace linattn::cpu::transpose
