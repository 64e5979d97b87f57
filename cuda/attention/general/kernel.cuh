// The general kernel: one role of roles.cuh for one job, for any dtype, size and gates. It rounds
// no operand, so it is also the check on the tensor cores.
#pragma once

#include "attention/rules.h"
#include "cuda/attention/general/chunk.cuh"
#include "cuda/attention/general/loader.cuh"
#include "cuda/attention/general/pool_io.cuh"
#include "cuda/attention/general/results.cuh"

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

// Takes a route's tokens in parts, by changing the route in shared memory. A part ends at a
// snapshot. A rule with two writes reads for a call's first token otherwise than for later ones,
// so an invariant call starts anew wherever another call might.
template <class T, class Rule>
class Parts {
  static constexpr int kInvariantCuts = 64;

 public:
  // Otherwise the route is swept as it is.
  LINATTN_DEVICE static bool are_needed(const Problem& problem, const Route& route) {
    return route.target < 0 && (problem.in_place || restarts(problem));
  }

  // Stores any state that is due where the last part ended, and moves to the next part, if there
  // is one. Before the first, `route.read` is empty. It starts after a barrier and ends with one.
  LINATTN_DEVICE static bool advance(const Work& work, Route& route, const State<T>& state) {
    const Problem& problem = work.problem;
    const Task& task = route.task;
    const Range all = task.queries;
    const Snapshot snapshot = snapshot_in(problem, task.sequence, all);
    Range next{route.read.end, all.end};
    if (snapshot && snapshot.token == next.begin) PoolIo<T>(work, task, state).store(snapshot.row);
    if (snapshot && snapshot.token > next.begin) next.end = snapshot.token;
    if (restarts(problem))
      next = next.slice(0, kInvariantCuts - (next.begin - all.begin) % kInvariantCuts);
    __syncthreads();
    if (reread::thread_index() == 0) route.read = route.task.keys = next;
    __syncthreads();
    return next.size() > 0;
  }

 private:
  LINATTN_DEVICE static bool restarts(const Problem& problem) {
    return Rule::kWrites == 2 && problem.is_invariant && !problem.backward;
  }
};

template <class T, class Rule>
LINATTN_DEVICE void sweep_route(GeneralJob<T>& job, const GeneralSweep<T, Rule>& sweep,
                                const State<T>& state) {
  const Work& work = job.work;
  const Problem& problem = work.problem;
  const Route& route = job.route;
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
}

template <class T, class Rule>
LINATTN_DEVICE void run_general_job(GeneralJob<T> job) {
  const Work& work = job.work;
  const Problem& problem = work.problem;
  const Route& route = job.route;
  const State<T> state = state_of(job);
  const GeneralDecay<T> decay(job);
  const GeneralLoader<T> loader(job);
  const PoolIo<T> pool(work, route.task, state);
  decay.start();
  loader.start();
  const GeneralSweep<T, Rule> sweep(job, loader, decay);
  const bool reads_pool = problem.in_place && route.source == Route::kCallers;
  reads_pool ? pool.load() : state.start(work, route);
  const auto has_parts = [&] { return Parts<T, Rule>::are_needed(problem, route); };
#pragma unroll 1
  while (!has_parts() || Parts<T, Rule>::advance(work, job.scratch.route(), state)) {
    sweep_route(job, sweep, state);
    if (!has_parts()) break;
  }
  if (State<T>::is_wanted(problem, route, job.role)) {
    const bool writes_pool = problem.in_place && route.target < 0;
    writes_pool ? pool.store(final_row(problem, route.task.sequence))
                : state.finish(work, route, job.role);
  }
  __syncthreads();
}

// Zeros, which is what the padding of every array must hold.
LINATTN_DEVICE void clear_scratch(std::byte* memory, int bytes) {
#pragma unroll 1
  for (int at = reread::thread_index() * kPackBytes; at < bytes; at += kPanelThreads * kPackBytes)
    *reinterpret_cast<Pack<float>*>(memory + at) = {};
}

// The blocks that a multiprocessor's registers must hold.
template <Memory kMemory>
inline constexpr int kGeneralBlocks =
    kMemory == Memory::kShared && kComputeCapability >= 90 ? 3 : 2;

template <class T, class Rule, Memory kMemory>
__global__ void __launch_bounds__(kPanelThreads, kGeneralBlocks<kMemory>)
    general_kernel(const __grid_constant__ Work work, const __grid_constant__ Placement placement,
                   std::byte* scratch) {
  std::byte* shared = ptx::shared_memory();
  std::byte* global_end = scratch + placement.global_bytes * (std::int64_t{blockIdx.x} + 1);
  const Scratch<T> arrays(placement, shared, kMemory == Memory::kShared ? shared : global_end);
  for (std::int64_t job = blockIdx.x; job < work.jobs(); job += gridDim.x) {
    Route route = work.route(job);
    if (!route.task) continue;
    if (Parts<T, Rule>::are_needed(work.problem, route)) route.read.end = route.read.begin;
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
