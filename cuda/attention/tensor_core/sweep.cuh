// One role of roles.cuh for one job, on tensor cores.
#pragma once

#include "cuda/attention/tensor_core/loader.cuh"
#include "cuda/attention/tensor_core/register_state.cuh"
#include "cuda/attention/tensor_core/results.cuh"
#include "cuda/attention/tensor_core/scores.cuh"

namespace linattn::cuda::attention {

template <class V>
class TensorCoreSweep {
 public:
  LINATTN_DEVICE TensorCoreSweep(const Work& work, const Route& route)
      : work_(work),
        problem_(work.problem),
        route_(takes_spans(V::kRole) ? park(route) : route),
        loader_(problem_, route_.task),
        results_(work, route_.task),
        state_(problem_) {}

  LINATTN_DEVICE void run() {
    start();
    if (problem_.causal && route_.target < 0) {
      sweep_spans<true, true>(route_.read);
    } else {
      sweep_spans<false, true>(route_.written);
      if constexpr (!V::kDecays) sweep<true, false>(route_.read);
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
          [&](const Span& span) {
            state_.store().enter(work_, route_, V::kSweep, span);
            state_.load();
          },
          [&](Range part) { sweep<kReads, kWrites>(part); },
          [&](std::int64_t entry) {
            if constexpr (V::kDecays && kReads)
              state_.checkpoint(work_.plan, route_.task.head, entry);
          });
    } else {
      sweep<kReads, kWrites>(tokens);
    }
  }

  // The tokens read the state, write into it, or in a causal sweep do both.
  template <bool kReads, bool kWrites>
  LINATTN_DEVICE void sweep(Range tokens) {
    constexpr bool kCausal = kReads && kWrites;
    SweepMemory<V>& memory = SharedMemory<V>::get().sweep;
    auto chunk = V::Tokens::first_of(tokens, V::kSweep);
    if (chunk.size() == 0) return;
    const auto fetch = [&](int ahead, Stage<V>& stage) {
      loader_.template fetch<kReads, kWrites>(chunk.next(ahead), stage);
    };
    fetch(0, memory.stages[0]);
    fetch(1, memory.stages[1]);
    loader_.publish(loader_.template load_scalars<kReads, kWrites>(chunk), memory.stages[0]);
    __syncthreads();

    for (int turn = 0; chunk.size() > 0; chunk = chunk.next(), turn ^= 1) {
      // Load the chunk.
      Stage<V>& stage = memory.stages[turn];
      const auto next_scalars = loader_.template load_scalars<kReads, kWrites>(chunk.next());
      loader_.template prepare<kReads, kWrites>(chunk, stage);
      if (kReads) results_.dot_readers(stage);
      __syncthreads();

      // Score it, and read the state.
      typename V::Accumulators sums = {};
      if (kCausal) score_chunk(problem_, stage, memory.scores);
      if (kReads) state_.read(stage, sums);
      if (kCausal) __syncthreads();

      // Read the chunk's own writes, and update the state.
      if (kReads) results_.load_targets(chunk);
      if (kCausal) read_chunk(stage, memory.scores, sums);
      if (kReads) results_.take(sums);
      if (kReads) state_.template read_z<kCausal>(stage);
      if (kWrites) state_.template write<kCausal>(stage);
      loader_.publish(next_scalars, memory.stages[turn ^ 1]);
      __syncthreads();

      // Store the results. The stage is free for the next copy unless they read its contents.
      if (!V::kAddsDecayTerms) fetch(2, stage);
      if (kReads) results_.template store<kCausal>(chunk, stage);
      if (V::kAddsDecayTerms) fetch(2, stage);
    }
    ptx::wait_for_copies<0>();
    __syncthreads();
  }

  // Stopping between spans keeps the whole route in use, and there are no registers left for it.
  LINATTN_DEVICE static const Route& park(const Route& route) {
    Route& parked = SharedMemory<V>::get().route;
    if (thread_index() == 0) parked = route;
    __syncthreads();
    return parked;
  }

  LINATTN_DEVICE void start() {
    SharedMemory<V>& shared = SharedMemory<V>::get();
    const Origin origin = origin_of(problem_, work_.plan, route_);
    const bool has_state = origin.state.kv || origin.state.z;
    if (const int c = thread_index(); c < V::Shape::kWidth) {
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
  const Loader<V> loader_;
  ResultWriter<V> results_;
  RegisterState<V> state_;
};

}  // namespace linattn::cuda::attention
