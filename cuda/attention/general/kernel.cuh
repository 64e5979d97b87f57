// The general kernel: one role of roles.cuh for one job, for any dtype, size and gates. It rounds
// no operand, so it is also the check on the tensor cores.
#pragma once

#include "cuda/attention/general/results.cuh"
#include "cuda/attention/state.cuh"

namespace linattn::cuda::attention {

inline constexpr int kGeneralThreads = 128;

// Takes one chunk through the rule's steps. Each file in rules/ specialises it, with
//   template <class T> static void advance(GeneralChunk<T>&, const GeneralTokens&);
template <class Rule>
struct GeneralSteps;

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
    for (int k = warp(); k < problem.key_dim; k += warp_count()) {
      const T* other = stored.kv.at<T>(entry, head, k);
      T product = lane() == 0 ? state.z[k] * stored.z.at<T>(entry, head)[k] : 0;
      for (int v = lane(); v < problem.value_dim; v += kWarp) product += state(k, v) * other[v];
      product = sum_lanes(product);
      if (lane() == 0) work.plan.decays.at<T>(entry, head)[k] = product;
    }
  }
  __syncthreads();
}

template <class T, class Rule>
LINATTN_DEVICE void run_general_job(GeneralChunk<T> chunk) {
  const Work& work = chunk.work;
  const Problem& problem = work.problem;
  const Route& route = chunk.route;
  const bool transposed = transposes_state(chunk.role);
  const State<T> state{chunk.state.data,
                       transposed ? 1 : chunk.state.stride,
                       transposed ? chunk.state.stride : 1,
                       chunk.z,
                       chunk.centre,
                       chunk.survival,
                       chunk.norms};
  for (int i = thread_index(); i < state_elements(problem); i += thread_count())
    chunk.state.data[i] = 0;
  __syncthreads();
  state.start(work, route);
  const bool sums = route.target >= 0;
  const bool stops = (takes_spans(chunk.role) || sums) && stops_at_spans(problem, route);
  // The route's written tokens, then those that read. One loop keeps the code to one copy.
#pragma unroll 1
  for (int leg = 0; leg < 2; ++leg) {
    chunk.reads = leg == 1;
    chunk.writes = leg == 0 || problem.causal;
    const auto sweep = [&](Range part) {
      auto tokens = GeneralTokens::first_of(part, route.sweep);
      for (; tokens.size() > 0; tokens = tokens.next()) GeneralSteps<Rule>::advance(chunk, tokens);
    };
    for_each_span(
        problem, work.plan, route, route.sweep, chunk.reads ? route.read : route.written, stops,
        [&](const Span& span) { state.enter(work, route, route.sweep, span); }, sweep,
        [&](std::int64_t entry) { checkpoint(state, work, route, entry); });
  }
  if (State<T>::is_wanted(problem, route, chunk.role)) state.finish(work, route, chunk.role);
  __syncthreads();
}

template <class T, class Rule>
__global__ void __launch_bounds__(kGeneralThreads)
    general_kernel(const __grid_constant__ Work work, Placement placement, std::byte* scratch) {
  std::byte* global = scratch + std::int64_t{placement.global_bytes} * blockIdx.x;
  std::byte* chunk = placement.shared_bytes == 0 ? global : ptx::shared_memory();
  std::byte* state =
      placement.shared_bytes == placement.chunk_bytes ? global : chunk + placement.chunk_bytes;
  for (std::int64_t job = blockIdx.x; job < work.jobs(); job += gridDim.x) {
    const Route route = work.route(job);
    if (!route.task) continue;
    run_general_job<T, Rule>({work, route, work.role(job), Rule::decays(work.problem),
                              reinterpret_cast<T*>(chunk), reinterpret_cast<T*>(state)});
  }
}

template <class T, class Rule>
void launch_general(const Work& work, const Device& device, std::byte* scratch,
                    cudaStream_t stream) {
  const Placement placement = place(work.problem, device);
  const Grid grid{lesser(work.jobs(), placement.max_blocks), kGeneralThreads,
                  static_cast<std::size_t>(placement.shared_bytes)};
  launch(general_kernel<T, Rule>, grid, stream, work, placement, scratch);
}

}  // namespace linattn::cuda::attention
