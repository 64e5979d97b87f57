// Brings a task's tokens into shared memory: its own once, and the others a stage at a time.
#pragma once

#include "cuda/tiles/shared_tiles.cuh"
#include "cuda/window/launchers.h"
#include "window/mix.h"
#include "window/task.h"

namespace linattn::cuda::window {

// Each warp owns a tile of tokens.
inline constexpr int kOwnTokens = 64;
inline constexpr int kThreads = kOwnTokens / kTile * kWarp;

// K and V are both padded to kWidth. kKeyGrad serves the sinks too.
template <DType kHalfType, int kPaddedWidth, Pass kWhich>
struct Variant {
  static constexpr DType kDType = kHalfType;
  static constexpr Pass kPass = kWhich;
  static constexpr bool kOwnsKeys = owns_keys(kPass);
  static constexpr int kWidth = kPaddedWidth;
  static constexpr int kChannelTiles = kWidth / kTile;
  static constexpr int kStage = kWidth == 64 ? 64 : 32;  // other tokens
  static constexpr int kOwnOperands = kPass == Pass::kOutput ? 1 : 2;
  static constexpr bool kHoldsOwn = kWidth == 64 || kPass == Pass::kOutput;  // in registers

  using Half = Halves<kDType>;
  using OwnTask = Task<kOwnsKeys>;
  using OwnChunk = HalfChunk<kDType, ChunkShape<kWidth, kOwnTokens>>;
  using Sums = Floats[kChannelTiles];

  struct Stage {
    HalfChunk<kDType, ChunkShape<kWidth, kStage>> operands[2];  // by Operand
    QueryTerms<float> terms[kOwnsKeys ? kStage : 8];
  };

  struct Memory {
    OwnChunk own[kOwnOperands];  // by Operand; at the end, the results
    Stage stages[2];
    Mix<float> mixes[kPass == Pass::kOutput ? kOwnTokens : 1];
    OwnTask task;  // in registers, it and all that follows from it would make the kernels spill
  };

  LINATTN_DEVICE static Memory& memory() {
    return *reinterpret_cast<Memory*>(ptx::shared_memory());
  }
  LINATTN_DEVICE static OwnTask task(const Problem& problem) {
    return memory().task.rebound(problem);
  }
};

// A warp's share of kRows rows of two tensors, which may lie anywhere. Each lane finds one row's
// address, and hands it to the lanes that move the row's vectors.
template <class V, int kRows>
class WarpRows {
  static constexpr int kOwnRows = kRows / (kThreads / kWarp);
  static constexpr int kLanesPerRow = V::kWidth / kPerLane;
  static constexpr int kAtOnce = kWarp / kLanesPerRow;

 public:
  static constexpr int kVectors = kOwnRows / kAtOnce;  // of a tensor, in each lane

  // Of the first `count` rows, row_at(tensor, row) is the address, or null for zeros.
  template <class RowAt>
  LINATTN_DEVICE WarpRows(int count, RowAt row_at) {
    const int row = reread::warp() * kOwnRows + reread::lane() % kOwnRows;
    address_ = row < count ? row_at(reread::lane() / kOwnRows % 2, row) : nullptr;
  }

  // Calls visit(n, row, vector, its address, whether it exists) for this lane's nth vector. The
  // whole warp must call it.
  template <class Visit>
  LINATTN_DEVICE void for_each_vector(int tensor, int width, Visit visit) const {
    const int first = reread::lane() / kLanesPerRow;
    const int vector = reread::lane() % kLanesPerRow;
    const int first_of_warp = reread::warp() * kOwnRows;
#pragma unroll
    for (int n = 0; n < kVectors; ++n) {
      const int row = first + n * kAtOnce;
      const std::uint64_t start =
          __shfl_sync(~0U, reinterpret_cast<std::uint64_t>(address_), tensor * kOwnRows + row);
      auto* address =  // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer
          reinterpret_cast<typename V::Half*>(start + vector * sizeof(typename V::Half));
      visit(n, first_of_warp + row, vector, address, start != 0 && vector * kPerLane < width);
    }
  }

  LINATTN_DEVICE void load(int tensor, int width, typename V::Half (&to)[kVectors]) const {
    for_each_vector(tensor, width,
                    [&](int n, int /*row*/, int /*vector*/, auto* from, bool exists) {
                      to[n] = exists ? *from : typename V::Half{};
                    });
  }

  // Starts to copy into shared memory.
  template <class Chunk>
  LINATTN_DEVICE void fetch(int tensor, int width, Chunk& to) const {
    for_each_vector(tensor, width, [&](int /*n*/, int row, int vector, auto* from, bool exists) {
      ptx::copy_async(&to.vector(row, vector), from, exists);
    });
  }

 private:
  std::byte* address_;
};

// The copy of one stage runs while the block computes on the one before.
template <class V>
class Feed {
 public:
  LINATTN_DEVICE explicit Feed(const Problem& problem) : problem_(problem) {
    const WarpRows<V, kOwnTokens> own(task().size(), [&](int operand, int row) {
      return task().own_row(static_cast<Operand>(operand % V::kOwnOperands), row).data;
    });
#pragma unroll
    for (int n = 0; n < V::kOwnOperands; ++n)
      own.fetch(n, task().width(static_cast<Operand>(n)), V::memory().own[n]);
    fetch_stage();
    ptx::wait_for_copies<0>();
    __syncthreads();
  }

  // The stages of all runs, in their order. The whole block must call it.
  LINATTN_DEVICE typename V::Stage& next() {
    ptx::wait_for_copies<0>();
    __syncthreads();
    typename V::Stage& arrived = V::memory().stages[filling_];
    filling_ ^= 1;
    fetch_stage();
    return arrived;
  }

 private:
  LINATTN_DEVICE typename V::OwnTask task() const { return V::task(problem_); }

  LINATTN_DEVICE void fetch_stage() {
    while (left_.size() <= 0 && run_ + 1 < task().runs()) left_ = task().all_others(++run_);
    if (left_.size() > 0) {
      typename V::Stage& stage = V::memory().stages[filling_];
      const auto count = static_cast<int>(lesser<std::int64_t>(left_.size(), V::kStage));
      const WarpRows<V, V::kStage> others(count, [&](int operand, int row) {
        return task().other_row(static_cast<Operand>(operand), run_, left_.begin + row).data;
      });
#pragma unroll
      for (int n = 0; n < 2; ++n)
        others.fetch(n, task().width(static_cast<Operand>(n)), stage.operands[n]);
      if (const int row = reread::thread_index(); V::kOwnsKeys && row < V::kStage) {
        ptx::copy_async(
            &stage.terms[row],
            task().of_query(problem_.grad.terms, task().head() + run_, left_.begin + row),
            row < count);
      }
      left_.begin += V::kStage;
    }
    ptx::commit_copies();
  }

  const Problem& problem_;
  int run_ = -1;
  Range left_;  // of that run
  int filling_ = 0;
};

}  // namespace linattn::cuda::window
