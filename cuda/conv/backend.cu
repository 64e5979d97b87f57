// Chooses a kernel and launches it. A thread walks one segment on its own channels, so the kernels
// need no shared memory and no barrier.
#include "cuda/conv/step.cuh"
#include "cuda/conv/windows.cuh"
#include "cuda/launch.h"

namespace linattn::cuda::conv {
namespace {

constexpr int kThreads = 128;
constexpr int kPackChannels = 4;
constexpr int kPackTaps = 4;  // with more, four channels' windows would not fit the registers

// On one multiprocessor, or 0 to let ptxas choose. It would spill the kernels for one channel.
template <template <class> class Sliding, class Shape>
constexpr int blocks_to_fit() {
  if (Shape::kChannels > 1) return 0;
  if (Shape::kDType == DType::kFloat64) return 1;
  return std::is_same_v<Sliding<Shape>, Forward<Shape>> ? 6 : 3;
}

template <template <class> class Sliding, class Shape>
__global__ void __launch_bounds__(kThreads, blocks_to_fit<Sliding, Shape>())
    conv_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  const unsigned threads_per_walk = problem.channels / Shape::kChannels;
  const std::uint64_t thread = std::uint64_t{blockIdx.x} * kThreads + thread_index();
  const auto index = static_cast<std::int64_t>(thread / threads_per_walk);
  if (index >= walk_count(problem.sequences, pass.split)) return;
  const Walk walk(problem, pass, index);
  const int first_channel = static_cast<int>(thread % threads_per_walk) * Shape::kChannels;
  Sliding<Shape> window(problem, {walk.batch(), first_channel});
  walk.clear_margins(window);
  walk.run(window);
  window.store_share(index);
}

int threads_per_walk(const Problem& problem) {
  return problem.channels / (takes_packs(problem) ? kPackChannels : 1);
}

// Enough segments to fill the card twice. Each loads its weights and repeats a few tokens, and
// in the backward pass stores a share, so none is shorter than kShortest.
Split split_of(const Problem& problem) {
  constexpr std::int64_t kThreadsPerMultiprocessor = 4096;
  constexpr std::int64_t kShortest = 48;  // a multiple of each pass's longest run
  const std::int64_t work = problem.batch * problem.sequences.length * threads_per_walk(problem);
  const std::int64_t wanted = work / (kThreadsPerMultiprocessor * current_device().multiprocessors);
  return split_every(clamped<std::int64_t>(wanted / kShortest, 1, 5) * kShortest,
                     problem.sequences);
}

template <class Shape>
void launch_as(const Problem& problem, cudaStream_t stream) {
  for_each_pass(problem, split_of(problem), [&](const Problem& part, const Pass& pass) {
    const std::int64_t threads = walk_count(part.sequences, pass.split) * threads_per_walk(part);
    launch(part.backward ? conv_kernel<Backward, Shape> : conv_kernel<Forward, Shape>,
           {ceil_div<std::int64_t>(threads, kThreads), kThreads}, stream, part, pass);
  });
}

template <DType kDType>
void launch_for(const Problem& problem, cudaStream_t stream) {
  if constexpr (kDType != DType::kFloat64) {
    if (takes_packs(problem))
      return launch_as<Shape<kDType, kPackTaps, kPackChannels>>(problem, stream);
  }
  launch_as<Shape<kDType, kMaxTaps, 1>>(problem, stream);
}

bool is_short_step(const Problem& problem) {
  const auto is_aligned = [](const Taps& x) {
    return (reinterpret_cast<std::intptr_t>(x.data) | x.row_stride) % sizeof(WordPair) == 0;
  };
  const Taps& bias = problem.bias;
  const std::int64_t length = problem.sequences.length;
  return problem.is_interleaved_step() && takes_packs(problem) && !problem.sequences.offsets &&
         length > 0 && length <= kMostSteps && is_aligned(problem.weight) &&
         is_aligned(problem.final) && is_aligned(bias) &&
         (!bias || bias.channel_stride == size_of(bias.dtype));
}

void launch_step(const Problem& problem, cudaStream_t stream) {
  const auto blocks =
      static_cast<unsigned>(ceil_div(problem.channels / kStepChannels, kStepThreads));
  launch(problem.keeps_oldest ? step_kernel<kStepTaps> : step_kernel<kStepTaps - 1>,
         {problem.batch * blocks, kStepThreads}, stream, problem, blocks);
}

}  // namespace

bool takes_packs(const Problem& problem) {
  const std::int64_t pack_bytes = std::int64_t{kPackChannels} * size_of(problem.dtype);
  const auto is_aligned = [&](const Rows& rows) {
    const auto address = reinterpret_cast<std::intptr_t>(rows.data);
    return (address | rows.batch_stride | rows.row_stride) % pack_bytes == 0;
  };
  // The results are fresh tensors, whose rows are aligned if they are whole packs.
  return problem.dtype != DType::kFloat64 && problem.taps <= kPackTaps &&
         problem.channels % kPackChannels == 0 && is_aligned(problem.x) &&
         is_aligned(problem.grad.out);
}

std::int64_t share_count(const Problem& problem) {
  return walk_count(problem.sequences, split_of(problem));
}

void convolve(const Problem& problem, void* stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  if (is_short_step(problem)) return launch_step(problem, queue);
  switch (problem.dtype) {
    case DType::kFloat32:
      return launch_for<DType::kFloat32>(problem, queue);
    case DType::kFloat64:
      return launch_for<DType::kFloat64>(problem, queue);
    case DType::kBFloat16:
      return launch_for<DType::kBFloat16>(problem, queue);
    case DType::kFloat16:
      return launch_for<DType::kFloat16>(problem, queue);
  }
}

}  // namespace linattn::cuda::conv
