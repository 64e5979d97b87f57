// Turns each sequence's segment sums into running totals, in a fixed order.
#include "cuda/attention/work.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = 256;

// The tasks of a sequence share out the elements of the state.
template <class T>
__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ Work work) {
  constexpr int kInFlight = 8;  // loads, whose latency is all that this kernel costs
  const Task task = locate(work.problem, work.plan, blockIdx.x);
  if (!task) return;
  const int count = task.sums(work.problem.causal);
  const int size = work.problem.key_dim * (work.problem.value_dim + 1);
  for (int e = task.segment * kThreads + thread_index(); e < size; e += task.segments * kThreads) {
    const auto entry = [&](int i) {
      return work.plan.states.kv.at<T>(task.first_entry + i, task.head) + e;
    };
    const auto log_decay = [&](int i) {
      return work.plan.decays.at<T>(task.first_entry + i,
                                    task.head)[decay_channel(work.problem, e)];
    };
    T total = 0;
    for (int first = 0; first < count; first += kInFlight) {
      T sums[kInFlight];
      T logs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        sums[i] = first + i < count ? *entry(first + i) : 0;
        logs[i] = first + i < count && work.problem.log_decay ? log_decay(first + i) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < count) *entry(first + i) = total = total * decay_of(logs[i]) + sums[i];
      }
    }
  }
}

}  // namespace

void launch_scan(const Work& work, cudaStream_t stream) {
  launch(work.problem.dtype == DType::kFloat64 ? scan_kernel<double> : scan_kernel<float>,
         {work.jobs(), kThreads}, stream, work);
}

}  // namespace linattn::cuda::attention
