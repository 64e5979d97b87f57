// One call of linear attention as the kernels see it: pointers, strides and options that have
// already been checked.
#pragma once

#include "attention/raw_gates.h"
#include "attention/state_space.h"
#include "base/gates.h"
#include "base/pool.h"
#include "base/sequences.h"

namespace linattn::attention {

inline constexpr int kMaxDim = 1024;  // of K and of V
inline constexpr double kL2NormEps = 1e-6;

enum class FeatureMap : std::uint8_t { kElu, kRelu, kIdentity, kL2Norm };

// The operands of a token's second write, b (S^T a)^T. Both are like the key.
struct LowRank {
  Rows a;
  Rows b;

  LINATTN_INLINE explicit operator bool() const { return bool(a); }
};

// What the backward pass adds to a Problem. Results have one head per output head; the caller sums
// those that share an input.
struct Gradients {
  Rows out;
  StateRows final;

  Rows query;
  Rows key;
  Rows value;
  LowRank low_rank = {};
  StateSpaceGrads state_space = {};
  StateRows initial;

  // These and all below are in the state dtype.
  Rows log_decay;  // absent if it is not wanted
  Rows beta;       // dense along the tokens

  Rows blends = {};  // a Blend for each token, if the output is one part of a weighted mean

  // Scratch that one pass leaves for another, a row per token. See for_each_scratch().
  Rows weights = {};          // TokenWeights, when normalising
  Rows residuals = {};        // what a token takes from the state, under a rule that erases
  Rows residual_grads = {};   // their gradient
  Rows unrounded_value = {};  // `value` before it is rounded to the tokens' dtype
  Rows partial_key = {};      // the part of phi(k)'s gradient that comes through its write
};

struct Problem {
  DType dtype = DType::kFloat32;
  FeatureMap feature_map = FeatureMap::kElu;
  bool causal = true;
  bool normalize = true;
  // Whether an ignored token's output is 0, as it always is in RWKV-7 and Mamba-2. Its query and
  // d(out) may then hold NaN. Only for causal calls without a normaliser.
  bool ignores_queries = false;
  double scale = 1;
  double eps = 0;

  std::int64_t batch = 0;
  std::int64_t sequences = 0;  // the batch, or the number of packed sequences
  std::int64_t query_length = 0;
  std::int64_t key_length = 0;
  int heads = 0;  // of the output
  int key_dim = 0;
  int value_dim = 0;

  Rows query;
  Rows key;
  Rows value;
  Rows out;
  Mask mask;
  Integers offsets;
  Gates log_decay;     // of width 1, or K for a decay per channel
  Gates beta;          // only rules/delta.h and its kernels look at it
  RawGates raw_gates;  // only with beta, and a decay that has a row for each token
  LowRank low_rank;
  StateSpace state_space;  // in place of beta, and with a rate of log_decay too
  // RWKV-6's u, K numbers for each head. With it a token reads the state before it decays and
  // writes it, and its own write weighted by u. Only for the additive rule with K decays a token,
  // the identity map and ignores_queries.
  Gates bonus;
  StateRows initial;
  StateRows final;

  // [N, heads, 1, V] in the state dtype, when normalising with at least one query: the mean of the
  // values in the final state. Every forward pass writes it, as its schema promises. Only a
  // non-causal backward pass reads it; see centre.h. Kernels that do not centre write zeros.
  Rows centre;

  // [B, heads, T, 1] in the state dtype. If it is there, a normalised forward pass or step leaves
  // each token's phi(q) . z in it.
  Rows denominators;

  // [B, heads, 1, bytes], aligned to 16 bytes. If it is there, a forward pass on the gated CUDA
  // kernels fills it, and the backward pass reads it and need not sweep forward again.
  Rows saved;

  bool backward = false;
  Gradients grad;

  // Whether a sequence's bits must depend neither on the other sequences and the machine's
  // parallelism, nor on cuts between calls at multiples of 64 tokens.
  bool is_invariant = false;

  // For a step alone, whose `initial` and `final` are both the pool.
  bool in_place = false;
  Pool pool;
  DType pool_dtype = DType::kFloat32;  // see has_half_pool()
  bool values_first = false;           // whether the pool's kv is [N, H, V, K]
  std::int64_t most_steps = 1;         // in a sequence that goes token by token; see stepping.h

  LINATTN_INLINE Sequences key_sequences() const { return {offsets, sequences, key_length}; }

  // Whether the caller's states are in `pool_dtype`, and not in the state dtype.
  LINATTN_INLINE bool has_half_pool() const { return size_of(pool_dtype) == 2; }

  // Kernels with two writes have no form for a decay per token, so they take K = 1 this way too.
  LINATTN_INLINE bool decays_per_channel() const { return log_decay.width > 1 || low_rank; }

  // Whether the mask applies to the queries too. Otherwise an ignored token still reads the state.
  LINATTN_INLINE bool masks_queries() const { return ignores_queries || low_rank || state_space; }

  LINATTN_INLINE bool has_zero_output(std::int64_t row, std::int64_t token) const {
    return masks_queries() && mask.ignores(row, token);
  }

  template <class T>
  LINATTN_INLINE DecayReader<T> log_decay_of(std::int64_t row, int head) const {
    return {log_decay, raw_gates, mask, row, head};
  }
};

// Whether the call subtracts a centre from the values, and whether that changes along the tokens.
LINATTN_INLINE bool is_centred(const Problem& problem) {
  return problem.backward && problem.normalize;
}
LINATTN_INLINE bool moves_centre(const Problem& problem) {
  return is_centred(problem) && problem.causal;
}

}  // namespace linattn::attention
