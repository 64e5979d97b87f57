// Forms the teams, and launches the kernels.
#include <bit>

#include "cuda/launch.h"
#include "cuda/norm/pass.cuh"

namespace linattn::cuda::norm {
namespace {

constexpr int kSmallTeamsThreads = 128;  // in a block whose teams are at most a warp
constexpr int kSumThreads = 512;         // at most
constexpr int kSumChannels = 8;          // in a block of sum_kernel: one sector of each share

// The threads for which a multiprocessor must have registers. A streaming block waits for its own
// loads, so another should fit beside it: 640 are two blocks on groups of 5,120 channels.
LINATTN_INLINE constexpr int resident_threads(bool backward, bool holds) {
  if (holds) return backward ? kMostThreads : 768;
  return backward ? 640 : 1024;
}

template <class Piece, bool kBackward, bool kHolds>
__global__ void __launch_bounds__(resident_threads(kBackward, kHolds), 1)
    norm_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Teams teams) {
  Pass<Piece, kBackward> pass(problem, teams);
  if constexpr (kHolds) {
    pass.hold();
  } else {
    pass.stream();
  }
}

// Sums the shares into the weight's gradient, in a fixed order.
template <class T>
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(const T* shares, std::int64_t count, int channels, Output total) {
  const std::int64_t channel = std::int64_t{blockIdx.x} * kSumChannels + lane() % kSumChannels;
  T sum = 0;
  if (channel < channels) {
#pragma unroll 4
    for (std::int64_t s = thread_index() / kSumChannels; s < count;
         s += thread_count() / kSumChannels)
      sum += shares[s * channels + channel];
  }
  for (int step = kSumChannels; step < kWarp; step *= 2) sum += __shfl_xor_sync(~0U, sum, step);
  T* of_warps = reinterpret_cast<T*>(ptx::shared_memory());
  if (lane() < kSumChannels) of_warps[warp() * kSumChannels + lane()] = sum;
  __syncthreads();
  if (thread_index() >= kSumChannels || channel >= channels) return;
  for (int w = 1; w < warp_count(); ++w) sum += of_warps[w * kSumChannels + lane()];
  store_element(total.dtype, total.at(channel), 0, sum);
}

// The results are fresh tensors, whose groups are aligned if they are whole pieces.
bool takes_wide_pieces(const Problem& problem) {
  const auto is_aligned = [](const Input& input) {
    std::int64_t bits = reinterpret_cast<std::intptr_t>(input.data);
    for (const std::int64_t stride : input.strides) bits |= stride;
    return bits % kPackBytes == 0;
  };
  return problem.x.dtype != DType::kFloat64 && problem.group_size % kWidePiece == 0 &&
         is_aligned(problem.x) && is_aligned(problem.gate) && is_aligned(problem.weight) &&
         is_aligned(problem.grad.out);
}

Teams teams_of(const Problem& problem) {
  Teams teams{};
  const bool is_wide = takes_wide_pieces(problem);
  teams.pieces = problem.group_size / (is_wide ? kWidePiece : 1);
  teams.holds = is_wide && teams.pieces <= kMostThreads;
  if (teams.pieces <= kWarp) {
    teams.size = static_cast<int>(std::bit_ceil(static_cast<unsigned>(teams.pieces)));
    teams.per_block = kSmallTeamsThreads / teams.size;
  } else {
    teams.size = round_up(ceil_div(teams.pieces, ceil_div(teams.pieces, kMostThreads)), kWarp);
    teams.per_block = 1;
  }
  // The backward pass has only the blocks that the card runs at once, since each stores a share.
  const int resident = resident_threads(problem.backward, teams.holds);
  const int per_multiprocessor = resident / teams.threads() * (problem.backward ? 1 : 8);
  const int blocks = per_multiprocessor * current_device().multiprocessors;
  teams.blocks = clamped<std::int64_t>(blocks / problem.groups, 1,
                                       ceil_div<std::int64_t>(problem.rows(), teams.per_block));
  teams.step = problem.row(teams.rows_per_turn());
  return teams;
}

template <class Piece, bool kHolds>
void launch_as(const Problem& problem, const Teams& teams, cudaStream_t stream) {
  const std::size_t shared_bytes = problem.backward ? Pass<Piece, true>::shared_bytes(teams)
                                                    : Pass<Piece, false>::shared_bytes(teams);
  launch(problem.backward ? norm_kernel<Piece, true, kHolds> : norm_kernel<Piece, false, kHolds>,
         {teams.blocks * problem.groups, teams.threads(), shared_bytes}, stream, problem, teams);
  if (!problem.grad.shares) return;
  using T = typename Piece::Number;
  const std::int64_t count = share_count(problem);
  constexpr int kSharesPerWarp = 4 * kWarp / kSumChannels;
  const auto warps = static_cast<int>(
      lesser<std::int64_t>(ceil_div<std::int64_t>(count, kSharesPerWarp), kSumThreads / kWarp));
  const Grid grid{ceil_div<std::int64_t>(problem.channels(), kSumChannels), warps * kWarp,
                  warps * sizeof(T) * kSumChannels};
  launch(sum_kernel<T>, grid, stream, reinterpret_cast<const T*>(problem.grad.shares.data), count,
         problem.channels(), problem.grad.weight);
}

}  // namespace

std::int64_t share_count(const Problem& problem) {
  const Teams teams = teams_of(problem);
  return teams.holds ? teams.blocks : lesser(teams.rows_per_turn(), problem.rows());
}

void normalize(const Problem& problem, void* stream) {
  using Wide = Piece<float, kWidePiece>;
  auto* const queue = static_cast<cudaStream_t>(stream);
  const Teams teams = teams_of(problem);
  if (teams.holds) return launch_as<Wide, true>(problem, teams, queue);
  if (takes_wide_pieces(problem)) return launch_as<Wide, false>(problem, teams, queue);
  if (problem.x.dtype == DType::kFloat64)
    return launch_as<Piece<double, 1>, false>(problem, teams, queue);
  launch_as<Piece<float, 1>, false>(problem, teams, queue);
}

}  // namespace linattn::cuda::norm
