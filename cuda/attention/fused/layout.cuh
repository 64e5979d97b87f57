// One variant of the fused kernel: its sizes and types, and what it keeps in shared memory.
#pragma once

#include "attention/centre.h"
#include "cuda/attention/fused/small_features.cuh"
#include "cuda/tiles/global_tiles.cuh"

namespace linattn::cuda::attention {

template <DType kHalfType, int kWidth, Role kPlayedRole>
struct Variant {
  static constexpr DType kDType = kHalfType;
  static constexpr Role kRole = kPlayedRole;
  static constexpr Operands kOperands = operands_of(kRole);
  static constexpr Input kReader = kOperands.reader;
  static constexpr Input kSelector = kOperands.selector;
  static constexpr Input kContent = kOperands.content;
  static constexpr Input kTarget = kOperands.target;
  static constexpr Sweep kSweep = direction_of(kRole);
  static constexpr bool kMayHoldLogs = kDType == DType::kFloat16;  // see small_features.cuh

  // Chunks are as long as lets every role fit a consumer card's 99 KB.
  using Shape = ChunkShape<kWidth, 4096 / kWidth>;
  using Tokens = TokenChunk<Shape::kChunk>;
  using Global = GlobalVectors<kDType, Shape>;
  using Half = Halves<kDType>;
  using WideOperand = Wide<kDType>;
  // A chunk's result, transposed: this warp's 16 channels for each tile of tokens.
  using Accumulators = Floats[Shape::kTokenTiles];
  // The same channels of a chunk's contents.
  using ContentTiles = Half[Shape::kTokenTiles];

  LINATTN_DEVICE static Global inputs(const Problem& problem, const Task& task, Input input,
                                      const Tokens& first) {
    return {rows_of(problem, input), task.batch, task.head, width_of(problem, input), first};
  }

  LINATTN_DEVICE static Global results(const Problem& problem, const Task& task,
                                       const Tokens& first) {
    return {results_of(problem, kRole), task.batch, task.head, width_of(problem, kTarget), first};
  }
};

struct Absent {};

template <bool kPresent, class T>
using PresentIf = std::conditional_t<kPresent, T, Absent>;

// One of the two chunks in flight.
template <class V>
struct Stage {
  using Operand = HalfChunk<V::kDType, typename V::Shape>;

  Operand readers;
  Operand selectors;
  Operand contents;
  // Only a reverse sweep has weights, and only kKeyGrad biases; see roles.cuh.
  alignas(8) float weights[V::Shape::kChunk];
  alignas(8) float biases[V::Shape::kChunk];
  bool ignored[V::Shape::kChunk];  // if the call has a mask
  // In float16: whether each warp has left a feature's log in an operand.
  alignas(8) bool logs_of_warp[V::Shape::kWarps];

  // Every thread must call this, and a barrier must follow before holds_logs().
  LINATTN_DEVICE void note_logs(bool has_logs) {
    const bool any = __any_sync(~0U, has_logs ? 1 : 0) != 0;
    if (lane() == 0) logs_of_warp[warp()] = any;
  }

  LINATTN_DEVICE bool holds_logs() const {
    if (!V::kMayHoldLogs) return false;
    std::uint64_t all = 0;
    __builtin_memcpy(&all, logs_of_warp, sizeof logs_of_warp);
    return all != 0;
  }

  // Whether the mask hides this thread's vector of the input, or of its gradient.
  LINATTN_DEVICE bool ignores(const Problem& problem, Input input, int tile) const {
    return is_masked(problem, input) && problem.mask.data != nullptr &&
           ignored[V::Shape::vector_row(tile)];
  }

  LINATTN_DEVICE void load_contents(typename V::ContentTiles& to) {
#pragma unroll
    for (int j = 0; j < V::Shape::kTokenTiles; ++j)
      to[j] = contents.transposed_tile(j, warp(), Side::kLeft);
  }
};

// The lower triangle of a chunk's scores.
template <class V>
struct ScoreTiles {
  using S = typename V::Shape;
  static constexpr int kCount = S::kTokenTiles * (S::kTokenTiles + 1) / 2;

  typename V::WideOperand tiles[kCount][kWarp];  // as each lane holds them
  float row_sums[S::kTokenTiles][S::kChunk];     // [tile of writers, reader]
};

template <class V>
struct SweepMemory {
  Stage<V> stages[2];
  ScoreTiles<V> scores;
  // On their way from warps, which hold channels, to threads, which hold vectors of a token.
  FloatChunk<typename V::Shape> results;
  PresentIf<V::kRole == Role::kQueryGrad, FloatChunk<typename V::Shape>> token_z;
};

template <class V>
struct SharedMemory {
  static constexpr int kWidth = V::Shape::kWidth;

  alignas(32) float z[kWidth];
  alignas(32) float centre[kWidth];
  alignas(8) float centre_change[kWidth];
  float survival[kWidth];
  float norms[Sample::kMaxSize];
  Route route;
  union {
    SweepMemory<V> sweep;
    float kv[kWidth][kWidth + 1];  // [K, V], between spans
  };

  LINATTN_DEVICE static SharedMemory& get() {
    return *reinterpret_cast<SharedMemory*>(ptx::shared_memory());
  }
};

}  // namespace linattn::cuda::attention
