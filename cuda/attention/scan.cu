// Turns each sequence's segment sums into running totals, in a fixed order.
#include "attention/centre.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerTask = 4;  // the kernel waits for loads, so it wants many threads
constexpr int kInFlight = 4;       // sums that a thread loads at once

// The tasks of a sequence share out these `elements` of an entry, which holds kv and then z.
// If kShifts, they are of kv, whose total moves from each sum's centre to the next; z must not
// have been scanned yet.
template <class T, bool kShifts>
__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ Work work, Range elements) {
  const Problem& problem = work.problem;
  const Plan& plan = work.plan;
  const Task task = locate(problem, plan, blockIdx.x / kBlocksPerTask);
  if (!task) return;
  const int count = task.sums(problem.causal);
  const int block = task.segment * kBlocksPerTask + static_cast<int>(blockIdx.x % kBlocksPerTask);
  const auto at = [&](const Rows& rows, int n) {
    return rows.at<T>(task.first_entry + n, task.head);
  };
#pragma unroll 1
  for (int e = static_cast<int>(elements.begin) + block * kThreads + thread_index();
       e < elements.end; e += task.segments * kBlocksPerTask * kThreads) {
    const int channel = problem.log_decay ? decay_channel(problem, e) : 0;
    const int k = e / problem.value_dim;
    const int v = e % problem.value_dim;
    // The roundings of a float32 total, times the centres' changes, would show in dq.
    double total = 0;
    double z_total = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kInFlight) {
      T sums[kInFlight];
      T logs[kInFlight];
      T z[kInFlight];
      T centre_change[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int n = lesser(first + i, count - 1);
        sums[i] = at(plan.states.kv, n)[e];
        logs[i] = problem.log_decay ? at(plan.decays, n)[channel] : 0;
        if constexpr (kShifts) {
          const Rows& centres = plan.sum_centres;
          z[i] = at(plan.states.z, n)[k];
          centre_change[i] = at(centres, n)[v] - at(centres, greater(n - 1, 0))[v];
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= count) break;
        const double decay = problem.log_decay ? decay_of(logs[i]) : 1;
        if constexpr (kShifts) {
          total -= z_total * centre_change[i];
          z_total = z_total * decay + z[i];
        }
        total = total * decay + sums[i];
        at(plan.states.kv, first + i)[e] = T(total);
      }
    }
  }
}

template <bool kShifts>
void scan(const Work& work, Range elements, cudaStream_t stream) {
  const bool is_double = work.problem.dtype == DType::kFloat64;
  launch(is_double ? scan_kernel<double, kShifts> : scan_kernel<float, kShifts>,
         {work.jobs() * kBlocksPerTask, kThreads}, stream, work, elements);
}

}  // namespace

void launch_scan(const Work& work, cudaStream_t stream) {
  const Problem& problem = work.problem;
  const int kv_size = problem.key_dim * problem.value_dim;
  const bool shifts = sums_have_centres(problem, sweep_of(work.pass));
  if (shifts) scan<true>(work, {0, kv_size}, stream);
  scan<false>(work, {shifts ? kv_size : 0, kv_size + problem.key_dim}, stream);
}

}  // namespace linattn::cuda::attention
