// What a block of the tensor-core kernel holds, and how its state gets into and out of registers.
#pragma once

#include "cuda/state.cuh"
#include "cuda/tensor_core_decay.cuh"
#include "cuda/tensor_core_rows.cuh"

namespace linattn::cuda {

template <DType kDType, class S, Role kRole>
class TensorCoreBlock {
 protected:
  using Operand = HalfChunk<kDType, S>;
  using Piece = Halves<kDType>;
  using Big = Wide<kDType>;
  using Tokens = Chunk<S::kChunk>;
  using Global = GlobalPieces<kDType, S>;

  static constexpr Input kReader = cast_of(kRole).reader;
  static constexpr Input kKey = cast_of(kRole).key;
  static constexpr Input kValue = cast_of(kRole).value;
  static constexpr Input kLikeResult = cast_of(kRole).like_result;
  static constexpr Sweep kSweep = sweep_of(kRole);

  // These roles leave the terms of the decay's gradient, whose errors pile up from mark to mark. So
  // they keep each token's own write apart, and take every rounded operand in two terms.
  static constexpr bool kLeavesTerms = S::kDecays && has_features(kLikeResult);
  static constexpr int kTerms = kLeavesTerms ? 2 : 1;
  using Rounded = Terms<Big, kTerms>;

  struct NoDecay {};

  struct Stage {
    Operand readers;
    Operand keys;
    Operand values;
    Token<float> tokens[S::kChunk];
    std::conditional_t<S::kDecays, ChunkDecay, NoDecay> decay;
  };

  struct Scratch {
    Stage stages[2];
    Big scores[kTerms][S::kScoreTiles][kWarp];  // as each lane holds them
    float own_scores[S::kChunk];
    float score_sums[S::kTokenTiles][S::kChunk];
    FloatChunk<S> sums[kRole == Role::kQueryGrad ? 2 : 1];  // the result; z as each token sees it
  };

 public:
  struct Shared {
    alignas(32) float z[S::kWidth];
    alignas(32) float centre[S::kWidth];
    Route route;
    union {
      Scratch scratch;
      float kv[S::kWidth][S::kWidth + 1];  // [K, V], before and after the sweep
    };
  };

  LINATTN_DEVICE TensorCoreBlock(const Work& work, const Route& route)
      : work_(work),
        problem_(work.problem),
        route_(kLeavesTerms ? park(route) : route),
        readers_(global(kReader)),
        keys_(global(kKey)),
        values_(global(kValue)),
        like_results_(global(kLikeResult)),
        results_(results_of(problem_, kRole), route.task, width_of(problem_, kLikeResult)),
        shared_(*reinterpret_cast<Shared*>(ptx::shared_memory())),
        scratch_(shared_.scratch) {}

 protected:
  // Stopping at marks keeps the whole route in use, and there are no registers left for it.
  LINATTN_DEVICE static const Route& park(const Route& route) {
    Route& parked = reinterpret_cast<Shared*>(ptx::shared_memory())->route;
    if (thread_index() == 0) parked = route;
    __syncthreads();
    return parked;
  }

  LINATTN_DEVICE Global global(Input input) const {
    return {rows_of(problem_, input), route_.task, width_of(problem_, input)};
  }

  LINATTN_DEVICE bool centred() const { return problem_.backward && problem_.centre; }

  LINATTN_DEVICE State<float> shared_state() const {
    return {&shared_.kv[0][0], S::kWidth + 1, 1, shared_.z};
  }

  // Calls visit(element, k, v) for this lane's part of the state.
  template <class Visit>
  LINATTN_DEVICE void for_each_element(Visit visit) {
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        const int row = warp() * kTile + row_of(e);
        const int column = c * kTile + column_of(e);
        visit(state_[c].x[e], transposes_state(kRole) ? row : column,
              transposes_state(kRole) ? column : row);
      }
    }
  }

  LINATTN_DEVICE void start() {
    const Task& task = route_.task;
    const Origin origin = origin_of(problem_, work_.plan, route_);
    const bool has_state = origin.state.kv || origin.state.z;
    if (const int c = thread_index(); c < S::kWidth) {
      const bool present = centred() && c < problem_.value_dim;
      shared_.centre[c] = present ? problem_.centre.at<float>(task.sequence, task.head)[c] : 0;
      if (!has_state || c >= problem_.key_dim) shared_.z[c] = 0;
    }
    if (!has_state) return;  // a sweep and share_state() both start with a barrier
    shared_state().start(work_, route_);
    for_each_element([&](float& element, int k, int v) {
      if (k < problem_.key_dim && v < problem_.value_dim) element = shared_.kv[k][v];
    });
    z_ = RowValues::load(shared_.z + warp() * kTile);
    __syncthreads();
  }

  // Copies the state from registers to shared memory, between sweeps.
  LINATTN_DEVICE State<float> share_state() {
    __syncthreads();
    for_each_element([&](float element, int k, int v) { shared_.kv[k][v] = element; });
    z_.store(shared_.z + warp() * kTile);
    return shared_state();
  }

  const Work& work_;
  const Problem& problem_;
  const Route& route_;
  const Global readers_, keys_, values_, like_results_, results_;
  Shared& shared_;
  Scratch& scratch_;

  Floats state_[S::kWarps] = {};
  RowValues z_ = {};  // of this warp's 16 key channels
  // For each of this thread's pieces: q or k before phi, and its part of q . z or d(out) . centre.
  Piece inputs_[S::kTokenTiles] = {};
  float reader_dots_[S::kTokenTiles] = {};
};

}  // namespace linattn::cuda
