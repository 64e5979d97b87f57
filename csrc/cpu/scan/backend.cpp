// Spreads a call over threads.
#include "cpu/scan/backend.h"

#include <atomic>

#include "cpu/scan/kernels.h"
#include "cpu/tiles/sizes.h"

namespace linattn::cpu::scan {
namespace {

constexpr int kNarrowestBand = 16;  // the floats in the widest vector

int worker_count(const Problem& problem, int threads) {
  // In updates of a plane. Loading and storing a state takes as long as kSetup of them.
  constexpr std::int64_t kWorkPerThread = 1 << 16;
  constexpr std::int64_t kSetup = 2;
  const Sequences& sequences = problem.sequences;
  const std::int64_t updates = problem.batch * sequences.length + sequences.count * kSetup;
  const std::int64_t work = updates * greater(problem.channels, kNarrowestBand) * problem.planes;
  return static_cast<int>(clamped<std::int64_t>(work / kWorkPerThread, 1, threads));
}

std::int64_t checkpoint_bytes(const Problem& problem, const Plan& plan) {
  if (!problem.backward) return 0;
  const auto chunks = ceil_div<std::int64_t>(plan.split.length, kChunk);
  return chunks * problem.carried_planes() * plan.width * size_of(problem.dtype);
}

}  // namespace

// Narrower bands cost nothing, and splitting a sequence repeats work, so that comes last. A packed
// row counts as one sequence, since one of its sequences may have nearly all of its tokens.
Plan plan_for(const Problem& problem, int threads) {
  const int workers = worker_count(problem, threads);
  const int widest = problem.has_bases() ? 256 : kWidestBand;
  const int group_size = greater(1, problem.channels / problem.groups);
  const std::int64_t rows = greater<std::int64_t>(1, problem.batch * problem.groups);
  std::int64_t bands = ceil_div(group_size, widest);
  if (rows < workers) bands = round_up(bands, ceil_div<std::int64_t>(workers, rows));
  const auto width =
      round_up<std::int64_t>(ceil_div<std::int64_t>(group_size, bands), kNarrowestBand);

  const std::int64_t ways = workers / (rows * ceil_div<std::int64_t>(group_size, width));
  const std::int64_t length = problem.sequences.length;
  Plan plan(problem, static_cast<int>(width),
            ways < 2 || problem.is_invariant
                ? length
                : round_up<std::int64_t>(ceil_div(length, ways + 1), kChunk));
  plan.workspace_bytes += workers * checkpoint_bytes(problem, plan);
  return plan;
}

void run(const Problem& problem, const Plan& plan, const Threads& threads, const Kernels& kernels) {
  const int workers = worker_count(problem, threads.count);
  for_each_pass(problem, plan, [&](Pass pass) {
    const std::int64_t tasks = (is_carry(pass) ? problem.sequences.count : plan.walks) * plan.bands;
    std::atomic<int> started = 0;
    share_tasks(threads, workers, tasks, [&](Queue& queue) {
      const std::int64_t own = plan.workspace_bytes - ++started * checkpoint_bytes(problem, plan);
      kernels.run(problem, plan, pass, problem.workspace + own, queue);
    });
  });
}

}  // namespace linattn::cpu::scan
