// The sweep kernel. Four warps prepare all of a chunk that does not depend on the state, while the
// other four take the state through the chunk before it. Only inputs and results, and what is saved
// for the gradients, touch global memory.
#pragma once

#include "cuda/attention/gated/sweep/assignment.cuh"
#include "cuda/attention/gated/sweep/rules.cuh"
#include "cuda/attention/gated/sweep/state_io.cuh"

namespace linattn::cuda::attention::gated {

inline constexpr int kSweepThreads = 2 * kSweepingWarps * kWarp;

// An instance includes the one that it needs.
template <class Base, int kKeyTiles, Sweep kSweep>
struct RawPipeline;
template <class Base, int kKeyTiles, Sweep kSweep>
struct ComputedPipeline;

template <class Base, int kKeyTiles, Sweep kSweep>
using PipelineFor = std::conditional_t<Base::kRaw, RawPipeline<Base, kKeyTiles, kSweep>,
                                       ComputedPipeline<Base, kKeyTiles, kSweep>>;

template <class V, Sweep kSweep, class Receiver>
LINATTN_DEVICE void sweep_piece(const SweepWork& work, const Task& task, const Piece& piece,
                                Receiver& receiver) {
  StateColumns<V> state(work.problem.key_dim);
  StateIo<V, kSweep> state_io(work, task, piece, state);
  state_io.open();
  if (piece.tokens.size() > 0) {
    TokenIo<V, kSweep> io(work, task, piece);
    const auto sweep_chunks = [&]<bool kHasQueries>(std::bool_constant<kHasQueries>) {
      for (; io.has_chunk(); io.next_chunk()) {
        auto chunk = receiver.next();
        ChunkSweep<V, kSweep, kHasQueries, decltype(chunk)>(work.problem, state, state_io, io, chunk)
            .run();
      }
    };
    receiver.open(piece);
    task.has_queries ? sweep_chunks(std::true_type{}) : sweep_chunks(std::false_type{});
    receiver.close();
  }
  state_io.close();
}

// A warp without columns only keeps the barriers going.
template <class V, class Receiver>
LINATTN_DEVICE void skip_piece(const Piece& piece, Receiver& receiver) {
  if (piece.tokens.size() == 0) return;
  receiver.open(piece);
  for (int n = piece.chunks<V::kChunk>(); n > 0; --n) receiver.next().release_matrices();
  receiver.close();
}

template <class Pipeline, Sweep kSweep>
__global__ void __launch_bounds__(kSweepThreads, Pipeline::kBlocksPerMultiprocessor)
    sweep_kernel(const __grid_constant__ SweepWork work) {
  using V = typename Pipeline::V;
  const Problem& problem = work.problem;
  Task task;
  if (!Assignment<kSweep>::find(work, task)) return;
  if (warp() >= kSweepingWarps) {
    typename Pipeline::Preparer preparer(work, task);
    task.for_each_piece(problem, [&](const Piece& piece) { preparer.prepare(piece); });
    return;
  }
  typename Pipeline::Receiver receiver(work);
  const int tiles =
      task.of_transition ? key_tiles(problem.key_dim) : value_tiles(problem.value_dim);
  task.for_each_piece(problem, [&](const Piece& piece) {
    if (task.first_tile + warp() >= tiles) return skip_piece<V>(piece, receiver);
    sweep_piece<V, kSweep>(work, task, piece, receiver);
  });
}

template <class Pipeline, Sweep kSweep>
void launch_pipeline(const SweepWork& work, cudaStream_t stream) {
  static_assert(Pipeline::kSharedBytes <= kMostSharedBytes);
  launch(sweep_kernel<Pipeline, kSweep>, {work.blocks(), kSweepThreads, Pipeline::kSharedBytes},
         stream, work);
}

template <DType kDType, Kind kKind, Operands kOperands, int kKeyTiles>
void launch_sweep(const SweepWork& work, Sweep sweep, cudaStream_t stream) {
  using enum Sweep;
  using Base = Variant<kDType, kKind, kOperands>;
  if (sweep == kForward) {
    launch_pipeline<PipelineFor<Base, kKeyTiles, kForward>, kForward>(work, stream);
  } else {
    launch_pipeline<PipelineFor<Base, kKeyTiles, kReverse>, kReverse>(work, stream);
  }
}

}  // namespace linattn::cuda::attention::gated
