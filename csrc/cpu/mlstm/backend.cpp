// Spreads a call over threads.
#include "cpu/mlstm/backend.h"

#include "cpu/mlstm/kernels.h"

namespace linattn::cpu::mlstm {
namespace {

constexpr std::int64_t kGatesPerThread = 1 << 10;

int workers_for(std::int64_t shares, const Threads& threads) {
  return static_cast<int>(clamped<std::int64_t>(shares, 1, threads.count));
}

}  // namespace

void run(const GatesProblem& problem, const Threads& threads, const Kernels& kernels) {
  const Sequences& sequences = problem.sequences;
  const std::int64_t tokens = sequences.length * (sequences.offsets ? 1 : sequences.count);
  share_tasks(threads, workers_for(tokens * problem.heads / kGatesPerThread, threads),
              problem.tasks(), [&](Queue& queue) { kernels.gates(problem, queue); });
}

void run(const DivisorProblem& problem, const Threads& threads, const Kernels& kernels) {
  const std::int64_t count = problem.batch * problem.length * problem.heads;
  share_tasks(threads, workers_for(count / kGatesPerThread, threads), problem.tasks(),
              [&](Queue& queue) { kernels.divisors(problem, queue); });
}

}  // namespace linattn::cpu::mlstm
