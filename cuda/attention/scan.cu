// Turns each sequence's segment sums into running totals, in a fixed order.
#include "attention/centre.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/elements.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerTask = 4;  // the kernel waits for loads, so it wants many threads
constexpr int kInFlight = 4;       // sums that a thread loads at once

// `total` after a segment whose log decays sum to `log`.
template <class T>
LINATTN_DEVICE double decayed(const Problem& problem, double total, T log) {
  if (!problem.log_decay) return total;
  const DecayFactor<T> factor = decay_factor(half_log_decay<T>(log));
  const double half = double{factor.high} + factor.low;
  return total * half * half;
}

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
        if constexpr (kShifts) {
          total -= z_total * centre_change[i];
          z_total = decayed(problem, z_total, logs[i]) + z[i];
        }
        total = decayed(problem, total, logs[i]) + sums[i];
        at(plan.states.kv, first + i)[e] = T(total);
      }
    }
  }
}

// Adds to each reverse sum's dz what the total before it gains by moving to this sum's centre. dS
// must have been scanned, and dz not yet. A warp takes one key channel at a time.
template <class T>
__global__ void __launch_bounds__(kThreads) shift_dz_kernel(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  const Plan& plan = work.plan;
  const Task task = locate(problem, plan, blockIdx.x / kBlocksPerTask);
  if (!task) return;
  const auto at = [&](const Rows& rows, int n, int k = 0) {
    return rows.at<T>(task.first_entry + n, task.head, k);
  };
  const int first_channel = static_cast<int>(blockIdx.x % kBlocksPerTask) * warp_count() + warp();
#pragma unroll 1
  for (int n = 1 + task.segment; n < task.sums(true); n += task.segments) {
    const T* from = at(plan.sum_centres, n - 1);
    const T* to = at(plan.sum_centres, n);
#pragma unroll 1
    for (int k = first_channel; k < problem.key_dim; k += kBlocksPerTask * warp_count()) {
      const T* total = at(plan.states.kv, n - 1, k);
      T shift = 0;
#pragma unroll 1
      for (int v = lane(); v < problem.value_dim; v += kWarp) shift += total[v] * (to[v] - from[v]);
      shift = sum_lanes(shift);
      const T log = problem.log_decay ? at(plan.decays, n)[problem.log_decay.width > 1 ? k : 0] : 0;
      if (lane() == 0) at(plan.states.z, n)[k] += T(decayed(problem, shift, log));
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
  const int size = kv_size + problem.key_dim;
  if (!moves_centre(problem)) return scan<false>(work, {0, size}, stream);
  if (sweep_of(work.pass) == Sweep::kForward) {
    scan<true>(work, {0, kv_size}, stream);
  } else {
    scan<false>(work, {0, kv_size}, stream);
    launch(problem.dtype == DType::kFloat64 ? shift_dz_kernel<double> : shift_dz_kernel<float>,
           {work.jobs() * kBlocksPerTask, kThreads}, stream, work);
  }
  scan<false>(work, {kv_size, size}, stream);
}

}  // namespace linattn::cuda::attention
