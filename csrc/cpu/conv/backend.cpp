// Spreads a call over threads.
#include "cpu/conv/backend.h"

#include "cpu/conv/kernels.h"

namespace linattn::cpu::conv {
namespace {

// A fixed length keeps the weight's gradient the same on any number of threads.
Split split_of(const Problem& problem) { return split_every(256, problem.sequences); }

}  // namespace

std::int64_t share_count(const Problem& problem) {
  return walk_count(problem.sequences, split_of(problem));
}

void convolve(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  // In outputs. A channel's weights and state take as long as kSetup of them.
  constexpr std::int64_t kWorkPerThread = 1 << 15;
  constexpr std::int64_t kSetup = 16;
  const Split split = split_of(problem);
  const std::int64_t walks = walk_count(problem.sequences, split);
  const std::int64_t work =
      (problem.batch * problem.sequences.length + walks * kSetup) * problem.channels;
  const auto workers = clamped<std::int64_t>(work / kWorkPerThread, 1, threads.count);
  share_tasks(threads, static_cast<int>(workers), walks * ceil_div(problem.channels, kBand),
              [&](Queue& queue) { kernels.convolve(problem, split, queue); });
}

}  // namespace linattn::cpu::conv
