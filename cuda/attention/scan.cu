// Turns each sequence's segment sums into running totals, in a fixed order.
#include "attention/centre.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = 256;

// The tasks of a sequence share out these `elements` of an entry, which holds kv and then z.
// If `shifts`, they are of kv, whose total moves from each sum's centre to the next; z must not
// have been scanned yet.
template <class T>
__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ Work work, Range elements, bool shifts) {
  constexpr int kInFlight = 8;  // loads, whose latency is all that this kernel costs
  const Problem& problem = work.problem;
  const Plan& plan = work.plan;
  const Task task = locate(problem, plan, blockIdx.x);
  if (!task) return;
  const int count = task.sums(problem.causal);
  for (int e = static_cast<int>(elements.begin) + task.segment * kThreads + thread_index();
       e < elements.end; e += task.segments * kThreads) {
    const auto at = [&](const Rows& rows, int i) {
      return rows.at<T>(task.first_entry + i, task.head);
    };
    // The roundings of a float32 total, times the centres' changes, would show in dq.
    double total = 0;
    double z_total = 0;
    for (int first = 0; first < count; first += kInFlight) {
      T sums[kInFlight] = {};
      T logs[kInFlight] = {};
      T z[kInFlight] = {};
      T centre_change[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int n = first + i;
        if (n >= count) continue;
        sums[i] = at(plan.states.kv, n)[e];
        if (problem.log_decay) logs[i] = at(plan.decays, n)[decay_channel(problem, e)];
        if (!shifts) continue;
        const int v = e % problem.value_dim;
        z[i] = at(plan.states.z, n)[e / problem.value_dim];
        centre_change[i] = at(plan.sum_centres, n)[v] - at(plan.sum_centres, greater(n - 1, 0))[v];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const double decay = decay_of(logs[i]);
        total = (total - z_total * centre_change[i]) * decay + sums[i];
        z_total = z_total * decay + z[i];
        if (first + i < count) at(plan.states.kv, first + i)[e] = T(total);
      }
    }
  }
}

}  // namespace

void launch_scan(const Work& work, cudaStream_t stream) {
  const Problem& problem = work.problem;
  const auto scan = [&](Range elements, bool shifts) {
    launch(problem.dtype == DType::kFloat64 ? scan_kernel<double> : scan_kernel<float>,
           {work.jobs(), kThreads}, stream, work, elements, shifts);
  };
  const int kv_size = problem.key_dim * problem.value_dim;
  if (!sums_have_centres(problem, sweep_of(work.pass)))
    return scan({0, kv_size + problem.key_dim}, false);
  scan({0, kv_size}, true);
  scan({kv_size, kv_size + problem.key_dim}, false);
}

}  // namespace linattn::cuda::attention
