// Finishes the gradients of Mamba-2's dt, A, bias and D in one launch, for which torch would need
// up to seven.
#include "cuda/attention/backend.h"
#include "cuda/attention/head_sums.cuh"
#include "cuda/launch.h"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = kSummingThreads;
constexpr int kSums = 3;       // of a head: for A, the bias and D
constexpr int kOwnTokens = 8;  // of dt's gradient, that a thread converts

// The first kSums blocks for each head sum. The others convert dt's gradient, where neighbouring
// threads take neighbouring heads.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    totals_kernel(const __grid_constant__ Problem problem,
                  const __grid_constant__ StateSpaceTotals totals, std::int64_t skip_count) {
  const StateSpaceGrads& shares = problem.grad.state_space;
  const std::int64_t length = problem.key_length;
  const std::int64_t block = std::int64_t{blockIdx.x} - std::int64_t{kSums} * problem.heads;
  if (block < 0) {
    const auto head = static_cast<int>(blockIdx.x / kSums);
    const unsigned which = blockIdx.x % kSums;
    const StateSpace& space = problem.state_space;
    const T slope = space.rate_is_log ? space.rate_of<T>(head) : 1;
    if (which == 0) sum_head<T>(shares.rate, problem.batch, length, head, totals.rate, slope);
    if (which == 1) sum_head<T>(shares.dt, problem.batch, length, head, totals.bias);
    if (which == 2) sum_head<T>(shares.skip, problem.batch, skip_count, head, totals.skip);
    return;
  }
  const std::int64_t index = block * kThreads + thread_index();
  const std::int64_t place = index / problem.heads;
  const auto head = static_cast<int>(index - place * problem.heads);
  const std::int64_t runs = ceil_div<std::int64_t>(length, kOwnTokens);
  if (place >= problem.batch * runs) return;
  const std::int64_t batch = place / runs;
  const std::int64_t first = (place - batch * runs) * kOwnTokens;
  const T* from = shares.dt.at<T>(batch, head) + first;
  std::byte* to = totals.dt.rows.at(batch, head, first);
  T grads[kOwnTokens];
#pragma unroll
  for (int n = 0; n < kOwnTokens; ++n) grads[n] = n < length - first ? from[n] : 0;
#pragma unroll
  for (int n = 0; n < kOwnTokens; ++n, to += totals.dt.rows.row_stride) {
    if (n < length - first) store_element(totals.dt.dtype, to, 0, grads[n]);
  }
}

}  // namespace

void finish_state_space(const Problem& problem, const StateSpaceTotals& totals, void* stream) {
  const std::int64_t runs = problem.batch * ceil_div<std::int64_t>(problem.key_length, kOwnTokens);
  const std::int64_t blocks =
      std::int64_t{kSums} * problem.heads + ceil_div<std::int64_t>(runs * problem.heads, kThreads);
  launch(problem.dtype == DType::kFloat64 ? totals_kernel<double> : totals_kernel<float>,
         {blocks, kThreads, kSummingBytes}, static_cast<cudaStream_t>(stream), problem, totals,
         skip_shares(problem) * problem.value_dim);
}

}  // namespace linattn::cuda::attention
