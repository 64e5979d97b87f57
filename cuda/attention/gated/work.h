// One launch of a gated kernel as it sees it, and the launchers.
#pragma once

#include "cuda/attention/gated/saved.h"
#include "cuda/attention/gated/segments.h"
#include "cuda/attention/pool.h"

namespace linattn::cuda::attention::gated {

// The problem is always swept causally. With computed operands it may lack its queries, or its keys
// and values, together with their results and gradients: a non-causal call is one of each.
// Its ignores_queries says that there is a mask, and that the rule or the call applies it to
// queries.
struct Work {
  Problem problem;
  Saved forward = {};
  Saved reverse = {};
  // For a quotient, [B, heads, T, value tiles + 1] in float32, which the forward sweep fills: the
  // products of d(out) with each tile of S^T phi(q), and last phi(q) . z.
  Rows dots = {};
};

// A block has four warps that sweep 16 columns of the state each, and four that prepare.
inline constexpr int kSweepingWarps = 4;
inline constexpr int kBlockColumns = 16 * kSweepingWarps;

struct SweepWork : Work {
  Segments segments;
  Summaries summaries;
  bool summarises = false;  // the launch fills `summaries`, and stores nothing else
  Rows results;             // where the output goes, or in reverse dv, unless that is absent
  PoolWork pool;            // of a step

  // The blocks that share the columns of one head's state, and those of its transition.
  LINATTN_INLINE int block_columns() const { return 16 * segments.block_tiles; }
  LINATTN_INLINE int state_blocks() const { return ceil_div(problem.value_dim, block_columns()); }
  LINATTN_INLINE int blocks_per_head() const {
    return state_blocks() +
           (summarises && erases(problem) ? ceil_div(problem.key_dim, block_columns()) : 0);
  }
  std::int64_t blocks() const {
    return (summarises ? segments.summaries() : segments.count) * problem.heads * blocks_per_head();
  }
};

// The build instantiates these three in translation units of their own. K is
// padded to 4, 8 or 16 tiles here.
template <DType kDType, Kind kKind, Operands kOperands, int kKeyTiles>
void launch_sweep(const SweepWork& work, Sweep sweep, cudaStream_t stream);

// With raw operands, a block sums dq and dk over the heads that share a row of their gradients, and
// turns any saved du into dv. For bfloat16, du's first term lies in dv's place.
template <DType kDType, Kind kKind>
void launch_raw_gradients(const Work& work, cudaStream_t stream);

template <DType kDType, Kind kKind>
void launch_computed_gradients(const Work& work, cudaStream_t stream);

void launch_chain(const SweepWork& work, cudaStream_t stream);

// For Mamba-2 with z: stores dz, and in `ungated` the gradient of the output before z gates it.
void launch_ungate(const Work& work, const Rows& ungated, const Device& device,
                   cudaStream_t stream);

}  // namespace linattn::cuda::attention::gated
