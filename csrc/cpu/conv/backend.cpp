// Spreads a call over threads.
#include "cpu/conv/backend.h"

#include "cpu/conv/kernels.h"

namespace linattn::cpu::conv {
namespace {

// A fixed length keeps the weight's gradient the same on any number of threads.
Split split_of(const Problem& problem) { return split_every(256, problem.sequences); }

bool is_interleaved(const Taps& tensor, int taps) {
  const std::int64_t size = size_of(tensor.dtype);
  return tensor.plane_stride == size && tensor.channel_stride == taps * size;
}

bool fits_step_kernel(const Problem& problem) {
  const bool is_step = problem.final && problem.final.data == problem.initial.data;
  return is_step && problem.taps == kStepTaps && problem.channels % kStepChannels == 0 &&
         is_interleaved(problem.weight, kStepTaps) &&
         is_interleaved(problem.final, problem.oldest ? kStepTaps : kStepTaps - 1);
}

void step(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  constexpr std::int64_t kOutputsPerThread = 1 << 13;
  const auto workers =
      clamped<std::int64_t>(problem.batch * problem.channels / kOutputsPerThread, 1, threads.count);
  share_tasks(
      threads, static_cast<int>(workers), problem.batch * ceil_div(problem.channels, kStepBand),
      [&](Queue& queue) { kernels.step(problem, queue); }, Stealing::kReluctant);
}

}  // namespace

std::int64_t share_count(const Problem& problem) {
  return walk_count(problem.sequences, split_of(problem));
}

void convolve(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  if (fits_step_kernel(problem)) return step(problem, threads, kernels);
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
