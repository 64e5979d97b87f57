// Spreads a call over threads.
#include "cpu/conv/backend.h"

#include "cpu/conv/kernels.h"

namespace linattn::cpu::conv {
namespace {

// A fixed length keeps the weight's gradient the same on any number of threads.
Split split_of(const Problem& problem) { return split_every(256, problem.sequences); }

bool fits_step_kernel(const Problem& problem) {
  return problem.is_interleaved_step() && problem.channels % kStepChannels == 0;
}

// Some of a call's sequences, and the tokens whose outputs are stored with them.
struct Work {
  std::int64_t sequences = 0;
  std::int64_t tokens = 0;
};

Work stepped_work(const Problem& problem) {
  Work work;
  for (std::int64_t n = 0; n < problem.sequences.count; ++n) {
    const std::int64_t length = sequence_tokens(problem.sequences, n).size();
    if (is_stepped(problem.pool.rows_of(n, length)))
      work = {work.sequences + 1, work.tokens + length};
  }
  return work;
}

void step(const Problem& problem, const Work& work, const Threads& threads,
          const Kernels& kernels) {
  constexpr std::int64_t kOutputsPerThread = 1 << 13;
  const auto workers =
      clamped<std::int64_t>(work.tokens * problem.channels / kOutputsPerThread, 1, threads.count);
  share_tasks(
      threads, static_cast<int>(workers),
      problem.sequences.count * ceil_div(problem.channels, kStepBand),
      [&](Queue& queue) { kernels.step(problem, queue); }, Stealing::kReluctant);
}

// Runs all that is not `stepped`.
void walk(const Problem& problem, const Pass& pass, const Work& stepped, const Threads& threads,
          const Kernels& kernels) {
  // In outputs. A channel's weights and state take as long as kSetup of them.
  constexpr std::int64_t kWorkPerThread = 1 << 15;
  constexpr std::int64_t kSetup = 16;
  const std::int64_t walks = walk_count(problem.sequences, pass.split);
  const std::int64_t tokens =
      problem.token_result() ? problem.batch * problem.sequences.length - stepped.tokens : 0;
  const bool after_steps = stepped.sequences > 0;
  if (after_steps && stepped.sequences == problem.sequences.count && tokens == 0) return;
  const std::int64_t work = (tokens + (walks - stepped.sequences) * kSetup) * problem.channels;
  const auto workers = clamped<std::int64_t>(work / kWorkPerThread, 1, threads.count);
  share_tasks(threads, static_cast<int>(workers), walks * ceil_div(problem.channels, kBand),
              [&](Queue& queue) { kernels.convolve(problem, pass, after_steps, queue); });
}

}  // namespace

std::int64_t share_count(const Problem& problem) {
  return walk_count(problem.sequences, split_of(problem));
}

void convolve(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  const Work stepped = fits_step_kernel(problem) ? stepped_work(problem) : Work{};
  if (stepped.sequences > 0) step(problem, stepped, threads, kernels);
  for_each_pass(problem, split_of(problem), [&](const Problem& part, const Pass& pass) {
    walk(part, pass, stepped, threads, kernels);
  });
}

}  // namespace linattn::cpu::conv
