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

}  // namespace

void run(const Problem& problem, Pass pass, const Threads& threads, const Kernels& kernels) {
  const Sequences& sequences = problem.layout.sequences;
  const std::int64_t keys = pass == Pass::kDeltas ? 1 : problem.layout.state_rows() + 1;
  const auto workers_for = [&](std::int64_t tokens) {
    return worker_count(threads,
                        tokens * problem.heads * keys * (problem.key.width + problem.value.width));
  };
  const auto share_tiles = [&](bool attends, bool advances) {
    share_tasks(
        threads, workers_for(sequences.count), sequences.count * HeadTiles(problem).per_sequence,
        [&](Queue& queue) { kernels.one_token(problem, attends, advances, queue); },
        Stealing::kReluctant);
  };
  if (pass == Pass::kStep || pass == Pass::kAdvance) {
    // One turn overwrites a row that no query sees. Rows may move only after every tile has read.
    const bool is_fused = pass == Pass::kStep && problem.ring;
    if (pass == Pass::kStep) share_tiles(true, is_fused);
    if (!is_fused) share_tiles(false, true);
    for (std::int64_t n = 0; n < sequences.count; ++n) advance_lengths(problem, n);
    return;
  }
  if (pass == Pass::kOutput && is_one_token(problem, sequences.offsets ? 1 : sequences.length)) {
    share_tiles(true, false);
    if (!sequences.offsets) return;
  }
  const Tasks tasks(problem, pass, problem.is_invariant ? kInvariantBlock : kBlock);
  share_tasks(threads, workers_for(token_count(sequences)), tasks.count(problem),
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
