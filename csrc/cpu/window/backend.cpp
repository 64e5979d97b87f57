// Spreads a pass over threads.
#include "cpu/window/backend.h"

#include "cpu/window/kernels.h"
#include "window/advance.h"

namespace linattn::cpu::window {
namespace {

// For work that is counted in the numbers that it reads.
int worker_count(const Threads& threads, std::int64_t work) {
  constexpr std::int64_t kWorkPerThread = 1 << 15;
  return static_cast<int>(clamped<std::int64_t>(work / kWorkPerThread, 1, threads.count));
}

std::int64_t token_count(const Sequences& sequences) {
  return sequences.length * (sequences.offsets ? 1 : sequences.count);
}

void run_one_token(const Problem& problem, bool is_step, const Threads& threads, int workers,
                   const Kernels& kernels) {
  const std::int64_t sequences = problem.layout.sequences.count;
  const auto share = [&](bool attends, bool advances) {
    share_tasks(
        threads, workers, sequences * HeadTiles(problem).per_sequence,
        [&](Queue& queue) { kernels.one_token(problem, attends, advances, queue); },
        Stealing::kReluctant);
  };
  share(true, is_step && problem.ring);
  if (!is_step) return;
  if (!problem.ring) share(false, true);  // rows may move only after every tile has read them
  for (std::int64_t n = 0; n < sequences; ++n) advance_length(problem, n);
}

}  // namespace

void run(const Problem& problem, Pass pass, const Threads& threads, const Kernels& kernels) {
  const Sequences& sequences = problem.layout.sequences;
  const std::int64_t keys = pass == Pass::kDeltas ? 1 : problem.layout.state_rows() + 1;
  const int workers = worker_count(threads, token_count(sequences) * problem.heads * keys *
                                                (problem.key.width + problem.value.width));
  const bool is_forward = pass == Pass::kOutput || pass == Pass::kStep;
  if (is_forward && sequences.length == 1 && !sequences.offsets)
    return run_one_token(problem, pass == Pass::kStep, threads, workers, kernels);
  const Tasks tasks(problem, pass, kBlock);
  share_tasks(threads, workers, tasks.count(problem),
              [&](Queue& queue) { kernels.pass(problem, pass, tasks, queue); });
}

void run(const Gather& gather, const Threads& threads, const Kernels& kernels) {
  const Sequences& sequences = gather.layout.sequences;
  const std::int64_t rows = gather.what == Gather::What::kEvicted ? token_count(sequences)
                                                                  : sequences.count * gather.rows;
  const std::int64_t width = gather.key.history.width + gather.value.history.width;
  const Blocks blocks = gather.blocks(kBlock);
  share_tasks(threads, worker_count(threads, rows * gather.heads * width),
              gather.task_count(blocks),
              [&](Queue& queue) { kernels.gather(gather, blocks, queue); });
}

}  // namespace linattn::cpu::window
