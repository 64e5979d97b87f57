// Spreads a call over threads.
#include "cpu/norm/backend.h"

#include "cpu/norm/kernels.h"

namespace linattn::cpu::norm {
namespace {

constexpr std::int64_t kElementsPerThread = 1 << 14;

// It depends on the shape alone, so the weight's gradient is the same on any number of threads.
std::int64_t rows_per_task(const Problem& problem) {
  constexpr std::int64_t kRowsPerShare = 32;  // so that the shares are small beside x
  const std::int64_t rows = ceil_div<std::int64_t>(kElementsPerThread, problem.channels());
  return problem.backward ? greater(rows, kRowsPerShare) : rows;
}

}  // namespace

std::int64_t share_count(const Problem& problem) {
  return ceil_div(problem.rows(), rows_per_task(problem));
}

void normalize(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  const std::int64_t rows = rows_per_task(problem);
  const auto workers = clamped<std::int64_t>(
      problem.rows() * problem.channels() / kElementsPerThread, 1, threads.count);
  share_tasks(threads, static_cast<int>(workers), share_count(problem),
              [&](Queue& queue) { kernels.normalize(problem, rows, queue); });
}

}  // namespace linattn::cpu::norm
