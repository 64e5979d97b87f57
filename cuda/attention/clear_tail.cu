// Zeros for the tokens past the last packed sequence. Only the device knows how many there are.
#include "attention/passes.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(kWarps* kWarp)
    clear_tail_kernel(const __grid_constant__ Problem problem) {
  Range tail = problem.key_sequences().packed_tail();
  // Offsets on a GPU need not start at 0. The tail wraps around to the tokens before the first.
  tail.end += problem.key_sequences().offset(0);
  for (std::int64_t index = std::int64_t{blockIdx.x} * kWarps + warp();
       index < tail.size() * problem.heads; index += std::int64_t{gridDim.x} * kWarps) {
    const auto head = static_cast<int>(index % problem.heads);
    for_each_token_result(problem, [&](const Rows& rows, int bytes) {
      if (!rows.owned_by(head)) return;
      auto* row = rows.at<std::uint16_t>(0, head,
                                         (tail.begin + index / problem.heads) % problem.key_length);
      for (int i = lane(); i < bytes / 2; i += kWarp) row[i] = 0;
    });
  }
}

}  // namespace

void launch_clear_tail(const Problem& problem, const Device& device, cudaStream_t stream) {
  const std::int64_t blocks = ceil_div<std::int64_t>(problem.key_length * problem.heads, kWarps);
  launch(clear_tail_kernel,
         {lesser<std::int64_t>(blocks, 4 * device.multiprocessors), kWarps * kWarp}, stream,
         problem);
}

}  // namespace linattn::cuda::attention
