// The variants of the staged kernels, and the record in which they pass a chunk on.
//
// S is the state before a chunk, and each product of two tokens includes the decay between them:
//
//   prepare    by chunk   P = tril(Q K^T)         A = tril(K K^T, -1)       M = A (I + beta A)^-1
//   sweep      in order   R = V - K S             r = R - M beta R          U = beta r
//                         out = Q S + P U         S += K^T U
//   sweep      in reverse D = K dS + P^T d(out)   du = D - M^T beta D       dv = beta du
//                         dS += Q^T d(out) - K^T dv
//   gradients  by chunk   dq, dk and the gates' gradients, from S and dS
//
// Without the delta rule, U = V and dv = D. The columns of S are independent, so a warp sweeps 16
// of them. z is one more column, whose values are 1.
#pragma once

#include "attention/problem.h"

namespace linattn::cuda::attention::staged {

inline constexpr int kBlockWarps = 4;  // of the sweeps and the gradients
inline constexpr int kWidthStep = 64;  // K is padded to a multiple of this
inline constexpr int kMaxWidth = 256;

enum class Kind : std::uint8_t {
  kAdditive,
  kQuotient,  // the additive rule's backward pass, when normalising
  kDelta,
  kTwoWrites,  // which has stages of its own, in rules/
};

// How many bfloat16 terms (tiles/split_tiles.cuh) each operand has, and how long a chunk is.
struct Format {
  DType dtype;
  Kind kind;
  // A decay per channel is multiplied into Q and K, which must then be rounded again. A decay per
  // token scales the other operand of each product instead, so Q and K stay exact.
  bool per_channel;

  LINATTN_INLINE constexpr bool erases() const { return kind >= Kind::kDelta; }
  LINATTN_INLINE constexpr int writes() const { return kind == Kind::kTwoWrites ? 2 : 1; }

  // One for each kind of reader and each write.
  LINATTN_INLINE constexpr int triangles() const { return (erases() ? 2 : 1) * writes(); }

  // Two terms hold a float16 exactly, and cannot overflow.
  LINATTN_INLINE constexpr int input_terms() const { return dtype == DType::kFloat16 ? 2 : 1; }

  // Of V or r, and their gradients. Under similar keys the writes of the delta rule all but cancel
  // each other, and with beta near 2 no later write corrects what was rounded away.
  LINATTN_INLINE constexpr int value_terms() const { return erases() ? 2 : input_terms(); }
  LINATTN_INLINE constexpr int key_terms() const {
    return per_channel ? value_terms() : input_terms();
  }

  // Of P, M and their gradients. For a quotient, the gradients of a query's scores sum to zero when
  // weighted by those scores, and the decay's gradient piles up whatever they miss that by.
  LINATTN_INLINE constexpr int matrix_terms() const {
    return kind == Kind::kAdditive ? input_terms() : 2;
  }

  // Of what is written into the state, and of a state in a record. In the gradients of a quotient
  // the values' mean cancels between S and z, so there both keep all of float32's digits.
  LINATTN_INLINE constexpr int write_terms() const {
    return kind == Kind::kQuotient ? 3 : value_terms();
  }
  LINATTN_INLINE constexpr int state_terms() const {
    return kind == Kind::kQuotient ? 3 : input_terms();
  }

  // Where keys are all but parallel and beta is near 1, each token erases what its gate has
  // decayed, and the gate's gradient is a small difference. Only such chunks record their states'
  // second term.
  LINATTN_INLINE constexpr bool has_remainders() const {
    return erases() && !per_channel && state_terms() == 1;
  }

  // Longer chunks halve the states in the records, but only fit the registers with single terms.
  LINATTN_INLINE constexpr int token_tiles() const {
    return write_terms() == 1 && !per_channel ? 4 : 2;
  }
  LINATTN_INLINE constexpr int chunk() const { return 16 * token_tiles(); }
  LINATTN_INLINE constexpr int pairs() const { return token_tiles() * (token_tiles() + 1) / 2; }

  // A sweep sees no gates, so formats with the same terms and chunks share one.
  LINATTN_INLINE constexpr bool sweeps_per_channel() const {
    return per_channel && (writes() == 2 || (dtype == DType::kBFloat16 && kind != Kind::kQuotient));
  }

  // The sizes of record.cuh's types.
  LINATTN_INLINE static constexpr int tile_bytes(int terms) { return 512 * terms; }
  LINATTN_INLINE constexpr int matrices_bytes() const {
    return 44 * chunk() + 128 + triangles() * pairs() * tile_bytes(matrix_terms());
  }
  LINATTN_INLINE constexpr int value_operands_bytes() const {
    return token_tiles() *
           tile_bytes(writes() * input_terms() + (erases() ? 2 : 1) * value_terms());
  }
};

// Where each part of a record begins, in bytes. The queries come first.
struct Layout {
  int key_tiles;    // with the padding
  int value_tiles;  // z is the tile after them

  int decays;   // the chunk's total, for each channel
  int writers;  // the keys as they are written
  int readers;  // the keys as they read: the same, unless a decay per channel is in them
  int second_writers;
  int matrices;  // Matrices
  // When normalising:
  int z;     // before the chunk, and then dz after it
  int dots;  // [value tile or z, token]: the sums of d(out) times the numerator, and q . z
  // In the backward pass:
  int values;      // ValueOperands for each value tile
  int states;      // StateOperands for each value tile and kWidthStep channels
  int remainders;  // the same for the states' second term, or 0 if no chunk needs it

  int bytes;
};

}  // namespace linattn::cuda::attention::staged
