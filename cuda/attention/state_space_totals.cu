// Finishes the gradients of Mamba-2's dt, A, bias and D in one launch, for which torch would need
// up to seven.
#include "cuda/attention/backend.h"
#include "cuda/launch.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = kMaxDim;  // so that each of D's channels has one
constexpr int kSums = 3;           // of a head: for A, the bias and D
constexpr int kOwnTokens = 8;      // of dt's gradient, that a thread converts

// Sums one head's `shares`, of which each row of the batch has `count` adjacent ones, into the
// `total.width` numbers of that head. The whole block calls it.
template <class T>
LINATTN_DEVICE void sum_head(const Rows& shares, std::int64_t batch, std::int64_t count, int head,
                             const Gates& total) {
  if (!total) return;
  T* sums = reinterpret_cast<T*>(ptx::shared_memory());
  const int width = total.width;
  const int slices = kThreads / width;
  const int me = thread_index();
  T sum = 0;
  for (std::int64_t b = 0; b < batch && me < slices * width; ++b) {
    const T* from = shares.at<T>(b, head);
#pragma unroll 8
    for (std::int64_t i = me; i < count; i += slices * width) sum += from[i];
  }
  sums[me] = sum;
  for (int left = slices; left > 1; left = ceil_div(left, 2)) {
    __syncthreads();
    if (me < left / 2 * width) sums[me] = sum += sums[me + ceil_div(left, 2) * width];
  }
  if (me < width) store_element(total.dtype, total.rows.at(0, head), me, sum);
}

// The first kSums blocks for each head sum. The others convert dt's gradient, where neighbouring
// threads take neighbouring heads.
template <class T>
__global__ void __launch_bounds__(kThreads)
    totals_kernel(const __grid_constant__ Problem problem,
                  const __grid_constant__ StateSpaceTotals totals, std::int64_t skip_count) {
  const StateSpaceGrads& shares = problem.grad.state_space;
  const std::int64_t length = problem.key_length;
  const std::int64_t block = std::int64_t{blockIdx.x} - std::int64_t{kSums} * problem.heads;
  if (block < 0) {
    const auto head = static_cast<int>(blockIdx.x / kSums);
    const unsigned which = blockIdx.x % kSums;
    if (which == 0) sum_head<T>(shares.rate, problem.batch, length, head, totals.rate);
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
         {blocks, kThreads, kThreads * sizeof(double)}, static_cast<cudaStream_t>(stream), problem,
         totals, skip_shares(problem) * problem.value_dim);
}

}  // namespace linattn::cuda::attention
