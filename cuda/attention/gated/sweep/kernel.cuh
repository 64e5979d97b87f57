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

// It follows the pipeline's shared memory.
struct BlockMemory {
  Task task;
  SavePlaces places[kSweepingWarps];
};
static_assert(sizeof(BlockMemory) <= kMostSharedBytes - kPipelineRoom);

template <class Pipeline>
inline constexpr int kBlockMemoryPlace =
    round_up<int>(Pipeline::kSharedBytes, alignof(BlockMemory));

// The piece has tokens.
template <class V, Sweep kSweep, class Receiver>
LINATTN_DEVICE void sweep_tokens(const SweepWork& work, BlockMemory& memory, const Piece& piece,
                                 Receiver& receiver, StateColumns<V>& state) {
  const Task& task = memory.task;
  const int warp = uniform_warp();
  TokenIo<V, kSweep> io(work, task, piece);
  const Saver<V, kSweep> saver(work, task.head, task.first_tile + warp, piece, memory.places[warp]);
  const auto sweep_chunks = [&]<bool kHasQueries>(std::bool_constant<kHasQueries>) {
    do {
      auto chunk = receiver.next();
      ChunkSweep<V, kSweep, kHasQueries, decltype(chunk)>(work.problem, state, saver, io, chunk)
          .run();
      io.next_chunk();
    } while (io.chunk().tokens() > 0);
  };
  receiver.open();
  // In reverse, only a transition or the keys' half of a non-causal call has no queries. Computed
  // operands have zeros in their place, and their preparing warps set the pace anyway.
  constexpr bool kAlwaysHasQueries = !V::kRaw || (kSweep == Sweep::kReverse && !V::kErases);
  kAlwaysHasQueries || task.has_queries ? sweep_chunks(std::true_type{})
                                        : sweep_chunks(std::false_type{});
  receiver.close();
}

template <class V, Sweep kSweep, class Receiver>
LINATTN_DEVICE void sweep_piece(const SweepWork& work, BlockMemory& memory, int n,
                                Receiver& receiver, StateColumns<V>& state) {
  const Task& task = memory.task;
  const Piece piece = task.piece<V, kSweep>(work, n);
  if (!piece.resumes) StateIo<V, kSweep>(work, task, piece, state).open();
  if (piece.tokens.size() > 0) sweep_tokens<V, kSweep>(work, memory, piece, receiver, state);
  // The piece is found anew, to spare the loop's registers.
  StateIo<V, kSweep>(work, task, task.piece<V, kSweep>(work, n), state).close();
}

// A warp without columns only keeps the barriers going.
template <class V, class Receiver>
LINATTN_DEVICE void skip_piece(const Piece& piece, Receiver& receiver) {
  if (piece.tokens.size() == 0) return;
  receiver.open();
#pragma unroll 1
  for (int n = piece.chunks<V::kChunk>(); n > 0; --n) receiver.next();
  receiver.close();
}

template <class Pipeline, Sweep kSweep>
__global__ void __launch_bounds__(kSweepThreads, Pipeline::kBlocksPerMultiprocessor)
    sweep_kernel(const __grid_constant__ SweepWork work) {
  using V = typename Pipeline::V;
  const Problem& problem = work.problem;
  auto& memory =
      *reinterpret_cast<BlockMemory*>(ptx::shared_memory() + kBlockMemoryPlace<Pipeline>);
  Task& task = memory.task;
  Task found;
  if (!Assignment<V, kSweep>(work, found).find()) return;
  if (thread_index() == 0) task = found;
  __syncthreads();

  if (uniform_warp() >= kSweepingWarps) {
    typename Pipeline::Preparer preparer(work, task);
    for (int n = 0; n < task.pieces(); ++n) preparer.prepare(task.piece<V, kSweep>(work, n));
    return;
  }
  typename Pipeline::Receiver receiver;
  const int tiles = V::kErases && task.of_transition ? key_tiles(problem.key_dim)
                                                     : value_tiles(problem.value_dim);
  if (uniform_warp() >= work.segments.block_tiles || task.first_tile + uniform_warp() >= tiles) {
    for (int n = 0; n < task.pieces(); ++n) skip_piece<V>(task.piece<V, kSweep>(work, n), receiver);
    return;
  }
  StateColumns<V> state(problem.key_dim);
  for (int n = 0; n < task.pieces(); ++n) sweep_piece<V, kSweep>(work, memory, n, receiver, state);
}

template <class Pipeline, Sweep kSweep>
void launch_pipeline(const SweepWork& work, cudaStream_t stream) {
  constexpr int kSharedBytes = kBlockMemoryPlace<Pipeline> + sizeof(BlockMemory);
  static_assert(kSharedBytes <= kMostSharedBytes);
  launch(sweep_kernel<Pipeline, kSweep>, {work.blocks(), kSweepThreads, kSharedBytes}, stream,
         work);
}

template <DType kDType, Kind kKind, Operands kOperands, int kKeyTiles>
void launch_sweep(const SweepWork& work, Sweep sweep, cudaStream_t stream) {
  using enum Sweep;
  using Base = Variant<kDType, kKind, kOperands>;
  constexpr int kTiles = Base::kFormat.sweep_tiles(kKeyTiles);
  if (sweep == kForward) {
    launch_pipeline<PipelineFor<Base, kTiles, kForward>, kForward>(work, stream);
  } else {
    launch_pipeline<PipelineFor<Base, kTiles, kReverse>, kReverse>(work, stream);
  }
}

}  // namespace linattn::cuda::attention::gated
