// Sums the shares of a weight's gradient, in the same order on every run.
#pragma once

#include "attention/problem.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {

using namespace linattn::attention;

inline constexpr int kSummingThreads = kMaxDim;  // so that each channel of a head has one
inline constexpr int kSummingBytes = kSummingThreads * sizeof(double);  // of shared memory

// Sums one head's `shares`, of which each row of the batch has `count` adjacent ones, into the
// `total.width` numbers of that head, times `factor`. The whole block calls it.
template <class T>
LINATTN_DEVICE void sum_head(const Rows& shares, std::int64_t batch, std::int64_t count, int head,
                             const Gates& total, T factor = 1) {
  if (!total) return;
  T* sums = reinterpret_cast<T*>(ptx::shared_memory());
  const int width = total.width;
  const int slices = kSummingThreads / width;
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
  if (me < width) store_element(total.dtype, total.rows.at(0, head), me, sum * factor);
}

}  // namespace linattn::cuda::attention
