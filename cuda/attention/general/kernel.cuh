// The general kernel: one role of roles.cuh for one job, for any dtype, size and gates. It rounds
// no operand, so it is also the check on the tensor cores.
#pragma once

#include "attention/rules.h"
#include "cuda/attention/general/chunk.cuh"
#include "cuda/attention/general/loader.cuh"
#include "cuda/attention/general/results.cuh"
#include "cuda/attention/state.cuh"

namespace linattn::cuda::attention {

// Takes tokens through a rule's steps, chunk by chunk. Each file in rules/ specialises it, with
//   GeneralSweep(const GeneralJob<T>&, const GeneralLoader<T>&, const GeneralDecay<T>&);
//   void operator()(GeneralTokens first) const;
// The constructor may set sources of its own. A sweep starts after a barrier and ends with one.
template <class T, class Rule>
class GeneralSweep;

// Stores the state at a checkpoint, or takes the product with the one there. It starts after a
// barrier and ends with one.
template <class T>
LINATTN_DEVICE void checkpoint(const State<T>& state, const Work& work, const Route& route,
                               std::int64_t entry) {
  const Problem& problem = work.problem;
  const StateRows& stored = work.plan.states;
  const int head = route.task.head;
  if (route.sweep == work.plan.first_gradient_sweep) {
    state.store(problem, stored, entry, head);
  } else {
    const RowTeam team = RowTeam::mine();
#pragma unroll 1
    for (int first = 0; first < problem.key_dim; first += kPanelRows) {
      const int k = lesser(first + team.row, problem.key_dim - 1);  // spare teams repeat the last
      const T* other = stored.kv.at<T>(entry, head, k);
      T product = team.lane == 0 ? state.z[k] * stored.z.at<T>(entry, head)[k] : 0;
#pragma unroll 8
      for (int v = team.lane; v < problem.value_dim; v += kTeamLanes)
        product += state(k, v) * other[v];
      product = sum_lanes<kTeamLanes>(product);
      if (team.lane == 0 && k == first + team.row) work.plan.decays.at<T>(entry, head)[k] = product;
    }
  }
  __syncthreads();
}

template <class T>
LINATTN_DEVICE State<T> state_of(const GeneralJob<T>& job) {
  const bool transposed = transposes_state(job.role);
  const int stride = job.state.stride * Pack<T>::kSize;
  return {reinterpret_cast<T*>(job.state.data),
          transposed ? 1 : stride,
          transposed ? stride : 1,
          job.scratch.z().data,
          job.scratch.centre().data,
          job.scratch.survival().data,
          job.scratch.norms().data};
}

template <class T, class Rule>
LINATTN_DEVICE void run_general_job(GeneralJob<T> job) {
  const Work& work = job.work;
  const Problem& problem = work.problem;
  const Route& route = job.route;
  const State<T> state = state_of(job);
  const GeneralDecay<T> decay(job);
  const GeneralLoader<T> loader(job);
  decay.start();
  loader.start();
  const GeneralSweep<T, Rule> sweep(job, loader, decay);
  state.start(work, route);
  const bool sums = route.target >= 0;
  const bool stops = (takes_spans(job.role) || sums) && stops_at_spans(problem, route);
  // The route's written tokens, then those that read. One loop keeps the code to one copy.
  // A rule with two writes has no written tokens, but a lead-in: the place before its first token.
#pragma unroll 1
  for (int leg = 0; leg < 2; ++leg) {
    job.reads = leg == 1 || Rule::kWrites == 2;
    job.writes = leg == 0 || problem.causal;
    Range tokens = job.reads ? route.read : route.written;
    const bool leads_in = Rule::kWrites == 2 && (leg == 0) == (route.sweep == Sweep::kForward);
    if (leads_in) tokens = {tokens.begin - 1, tokens.begin};
    for_each_span(
        problem, work.plan, route, route.sweep, tokens, stops && !leads_in,
        [&](const Span& span) {
          if (job.normalizes) state.enter(work, route, route.sweep, span);
        },
        // As a call, this would put the job on the stack.
        [&](Range part)
            __attribute__((always_inline)) { sweep(GeneralTokens::first_of(part, route.sweep)); },
        [&](std::int64_t entry) { checkpoint(state, work, route, entry); });
  }
  if (State<T>::is_wanted(problem, route, job.role)) state.finish(work, route, job.role);
  __syncthreads();
}

// Zeros, which is what the padding of every array must hold.
LINATTN_DEVICE void clear_scratch(std::byte* memory, int bytes) {
#pragma unroll 1
  for (int at = reread::thread_index() * kPackBytes; at < bytes; at += kPanelThreads * kPackBytes)
    *reinterpret_cast<Pack<float>*>(memory + at) = {};
}

template <class T, class Rule, Memory kMemory>
__global__ void __launch_bounds__(kPanelThreads, 2)
    general_kernel(const __grid_constant__ Work work, const __grid_constant__ Placement placement,
                   std::byte* scratch) {
  std::byte* shared = ptx::shared_memory();
  std::byte* global_end = scratch + placement.global_bytes * (std::int64_t{blockIdx.x} + 1);
  const Scratch<T> arrays(placement, shared, kMemory == Memory::kShared ? shared : global_end);
  for (std::int64_t job = blockIdx.x; job < work.jobs(); job += gridDim.x) {
    const Route route = work.route(job);
    if (!route.task) continue;
    clear_scratch(shared, placement.shared_bytes);
    if constexpr (kMemory == Memory::kAny)
      clear_scratch(global_end - placement.global_bytes, placement.global_bytes);
    __syncthreads();
    if (reread::thread_index() == 0) arrays.route() = route;
    __syncthreads();
    run_general_job<T, Rule>({work, work.role(job), Rule{}, arrays});
  }
}

template <class T, class Rule, Memory kMemory>
void launch_placed(const Work& work, const Placement& placement, std::int64_t blocks,
                   std::byte* scratch, cudaStream_t stream) {
  const Grid grid{blocks, kPanelThreads, static_cast<std::size_t>(placement.shared_bytes)};
  launch(general_kernel<T, Rule, kMemory>, grid, stream, work, placement, scratch);
}

}  // namespace linattn::cuda::attention
