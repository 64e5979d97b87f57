// One role of roles.cuh for one job, on tensor cores.
#pragma once

#include "cuda/attention/fused/loader.cuh"
#include "cuda/attention/fused/register_state.cuh"
#include "cuda/attention/fused/results.cuh"
#include "cuda/attention/fused/scalars.cuh"
#include "cuda/attention/fused/scores.cuh"

namespace linattn::cuda::attention {

template <class V>
class FusedSweep {
 public:
  LINATTN_DEVICE FusedSweep(const Work& work, const Route& route)
      : work_(work), problem_(work.problem), route_(park(route)), state_(problem_) {}

  LINATTN_DEVICE void run() {
    start();
    if (problem_.causal && route_.target < 0) {
      sweep_spans<true, true>(route_.read);
    } else {
      sweep_spans<false, true>(route_.written);
      sweep<true, false>(route_.read);
    }
    if (State<float>::is_wanted(problem_, route_, V::kRole))
      state_.store().finish(work_, route_, V::kRole);
  }

 private:
  template <bool kReads, bool kWrites>
  LINATTN_DEVICE void sweep_spans(Range tokens) {
    // The forward sums, which are kOutput's, keep a centre of 0: float32's rounding of an uncentred
    // sum is far below that of 16-bit operands.
    if constexpr (takes_spans(V::kRole) && (kReads || V::kRole == Role::kKeyGrad)) {
      for_each_span(
          problem_, work_.plan, route_, V::kSweep, tokens, stops_at_spans(problem_, route_),
          [&](const Span& span) { state_.enter(work_, route_, span); },
          [&](Range part) { sweep<kReads, kWrites>(part); },
          [](std::int64_t) {});  // only a decay has checkpoints
    } else {
      sweep<kReads, kWrites>(tokens);
    }
  }

  // The tokens read the state, write into it, or in a causal sweep do both. A chunk takes two
  // barriers, since its results leave while the next chunk is multiplied.
  template <bool kReads, bool kWrites>
  LINATTN_DEVICE void sweep(Range tokens) {
    constexpr bool kCausal = kReads && kWrites;
    SweepMemory<V>& memory = SharedMemory<V>::get().sweep;
    auto chunk = V::Tokens::first_of(tokens, V::kSweep);
    int size = chunk.size();
    if (size == 0) return;
    Loader<V, kReads, kWrites> loader(problem_, route_.task, chunk);
    TokenScalars<V, kReads, kWrites> scalars(problem_, route_.task, chunk);
    ResultWriter<V> results(problem_, route_.task, chunk);
    loader.fetch(size, memory.stages[0]);
    scalars.load(chunk);
    scalars.publish(memory.stages[0]);
    __syncthreads();

    for (int turn = 0;; turn ^= 1, size = chunk.size()) {
      Stage<V>& stage = memory.stages[turn];
      Stage<V>& next_stage = memory.stages[turn ^ 1];
      chunk = chunk.next();

      // Load the chunk, and store the results of the one before.
      loader.fetch(chunk.size(), next_stage);
      if (size > 0) loader.prepare(size, stage);
      __syncthreads();
      scalars.load(chunk);
      if (kReads) results.store();
      if (size == 0) break;

      const auto multiply = [&]<bool kLogs>() {
        // Score the chunk, read the state and update it.
        typename V::Accumulators sums = {};
        typename V::ContentTiles contents = {};
        if (kCausal) score_chunk<kLogs>(problem_, stage, memory.scores);
        if (kReads) state_.template read<kLogs>(stage, sums);
        if (kWrites) stage.load_contents(contents);
        if (kWrites) state_.template write<kLogs>(stage, contents);
        scalars.publish(next_stage);
        if (kReads) results.load_targets(size);
        __syncthreads();

        // Read the chunk's own writes. From here on a thread reads only its own vectors of the
        // stage's operands, so it may start their next copy without a barrier.
        if (kCausal) read_chunk<kLogs, V>(contents, memory.scores, sums);
        if constexpr (V::kRole == Role::kQueryGrad)
          state_.template advance_z<kLogs, kReads, kWrites>(contents);
        if (kReads) results.template take<kLogs, kCausal>(size, stage, sums);
      };
      if (stage.holds_logs()) {
        multiply.template operator()<V::kMayHoldLogs>();
      } else {
        multiply.template operator()<false>();
      }
    }
    ptx::wait_for_copies<0>();
    __syncthreads();
  }

  // The route is in use until the end, and there are no registers left for it.
  LINATTN_DEVICE static const Route& park(const Route& route) {
    Route& parked = SharedMemory<V>::get().route;
    if (reread::thread_index() == 0) parked = route;
    __syncthreads();
    return parked;
  }

  LINATTN_DEVICE void start() {
    SharedMemory<V>& shared = SharedMemory<V>::get();
    const Origin origin = origin_of(problem_, work_.plan, route_);
    const bool has_state = origin.state.kv || origin.state.z;
    if (const int c = reread::thread_index(); c < V::Shape::kWidth) {
      const float* centre = fixed_centre<float>(problem_, route_.task);
      shared.centre[c] = centre != nullptr && c < problem_.value_dim ? centre[c] : 0;
      shared.z[c] = 0;
    }
    if (!has_state) return;  // a sweep and store() both start with a barrier
    state_.in_shared_memory().start(work_, route_);
    state_.load();
  }

  const Work& work_;
  const Problem& problem_;
  const Route& route_;
  RegisterState<V> state_;
};

}  // namespace linattn::cuda::attention
