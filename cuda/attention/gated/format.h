// The gated kernels' equations, and the variants in which they are compiled.
//
// A sweep takes the state S through a sequence, chunk after chunk. Q, K and V have a row for each
// of the chunk's tokens, and each product of two tokens includes the decay between them:
//
//   prepare     P = tril(Q K^T)           A = tril(K K^T, -1)
//   forward     r = (I + A beta)^-1 (V - K S)
//               out = Q S + P beta r      S += K^T beta r
//   reverse     du = (I + beta A)^-T (K dS + P^T d(out))
//               dv = beta du              dS += Q^T d(out) - K^T beta du
//   gradients   dq, dk and the gates' gradients, for each span of tokens, from r, du, S and dS
//
// That is the delta rule. The additive rule has no A, so r = V, and its beta is 1, Mamba-2's
// step size or a write's weight. Its reverse sweep gives dv at once, and keeps no du.
// sweep/rules.cuh has RWKV-7's equations.
//
// "l2norm" is not applied to q and k, since a rounded unit vector may be longer than 1, and at
// beta = 2 the state would then grow without bound. Instead a query's factor scales its rows of
// Q S and P. A key's factor n scales its row of V once, and its rows of K S and A twice. So r is n
// times the token's true residual, du is the true one over n, and dv = beta n du.
#pragma once

#include "attention/rules.h"

namespace linattn::cuda::attention::gated {

using namespace linattn::attention;

inline constexpr int kMaxKeyDim = 256;

enum class Kind : std::uint8_t {
  kAdditive,
  kQuotient,  // the additive rule's backward pass, when normalising
  kDelta,
  kDplr,
};

// What the products with the state take as Q and K. Each has a folder, with its preparing warps and
// its gradients' kernel.
enum class Operands : std::uint8_t {
  kRaw,       // q and k as they are in memory; a decay per token scales the other operand
  kComputed,  // phi(q) and phi(k) times their decays, rounded anew
};

// Operands are sums of bfloat16 terms (tiles/split_tiles.cuh). This says how many each needs.
struct Format {
  DType dtype;
  Kind kind;
  Operands operands;

  LINATTN_INLINE constexpr bool erases() const { return kind >= Kind::kDelta; }
  LINATTN_INLINE constexpr bool is_raw() const { return operands == Operands::kRaw; }

  // Two terms hold a float16 exactly, and cannot overflow.
  LINATTN_INLINE constexpr int input_terms() const { return dtype == DType::kFloat16 ? 2 : 1; }

  // Of r and du, and of computed keys. Under similar keys the writes of the delta rule all but
  // cancel each other, and with beta near 2 no later write corrects what was rounded away.
  LINATTN_INLINE constexpr int value_terms() const { return erases() ? 2 : input_terms(); }

  // Of the triangles and their gradients. For a quotient, the gradients of a query's scores sum to
  // zero when weighted by those scores, and the decay's gradient piles up whatever they miss by.
  LINATTN_INLINE constexpr int matrix_terms() const {
    return kind == Kind::kAdditive ? input_terms() : 2;
  }

  // Of the triangles in a sweep. Where a key repeats at beta = 2, the solver's rounding is the same
  // in every chunk and adds up, which two terms would let pass float16's bound.
  LINATTN_INLINE constexpr int sweep_matrix_terms() const {
    return kind == Kind::kDelta && dtype == DType::kFloat16 ? 3 : matrix_terms();
  }

  // Of what is written into the state, and of the state as queries and the gradients' kernel read
  // it. In a quotient's gradients the values' mean cancels between S and z, so there both keep all
  // of float32's digits.
  LINATTN_INLINE constexpr int write_terms() const {
    return kind == Kind::kQuotient ? 3 : value_terms();
  }
  LINATTN_INLINE constexpr int state_terms() const {
    return kind == Kind::kQuotient ? 3 : input_terms();
  }

  // Of r and du as the gradients' kernel reads them.
  LINATTN_INLINE constexpr int saved_value_terms() const {
    return is_raw() ? input_terms() : value_terms();
  }

  // Where keys repeat, tokens erase each other's writes, and dq and the gradient of a decay per
  // token are small differences. Spans with such keys save a second term of everything, which is
  // called its remainder.
  LINATTN_INLINE constexpr bool has_remainders() const {
    return kind == Kind::kDelta && state_terms() == 1;
  }

  // Whether the forward sweep saves each chunk's P and A, and the reverse sweep loads them. With
  // computed operands they are half of the preparing warps' work.
  LINATTN_INLINE constexpr bool saves_triangles() const {
    return kind == Kind::kDelta && !is_raw();
  }

  // The tiles of K in the instance of the sweep that takes heads of up to `tiles`: 4, 8 or 16. Rare
  // calls take the next wider one, which skips their padding, so that the build is shorter.
  LINATTN_INLINE constexpr int sweep_tiles(int tiles) const {
    const bool is_rare = kind == Kind::kQuotient || dtype == DType::kFloat16;
    return !is_raw() && is_rare && tiles == (kind == Kind::kDplr ? 8 : 4) ? 2 * tiles : tiles;
  }

  // The tokens between two checkpoints of the state.
  LINATTN_INLINE constexpr int span() const { return kind == Kind::kDplr ? 32 : 64; }
};

// K is padded with zeros to a multiple of 64 channels, and V to one of 16.
LINATTN_INLINE constexpr int key_tiles(int key_dim) { return round_up(key_dim, 64) / 16; }
LINATTN_INLINE constexpr int value_tiles(int value_dim) { return ceil_div(value_dim, 16); }

// Of a call that has these kernels. It reads options and sizes, and which tensors are there.
inline Format format_of(const Problem& problem) {
  const bool is_linear =
      problem.feature_map == FeatureMap::kIdentity || problem.feature_map == FeatureMap::kL2Norm;
  const bool is_raw = problem.causal && is_linear && !problem.normalize &&
                      !problem.decays_per_channel() && problem.key_dim % 8 == 0 &&
                      problem.value_dim % 8 == 0;
  const Kind kind = with_rule(problem, [&]<class Rule>(Rule) {
    if (Rule::kErases) return Rule::kWrites == 2 ? Kind::kDplr : Kind::kDelta;
    return problem.backward && problem.normalize ? Kind::kQuotient : Kind::kAdditive;
  });
  return {problem.dtype, kind, is_raw ? Operands::kRaw : Operands::kComputed};
}

}  // namespace linattn::cuda::attention::gated
