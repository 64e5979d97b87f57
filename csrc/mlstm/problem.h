// The two calls that turn linear attention into an mLSTM, as the kernels of every back end see
// them: the gates before it, and the division after it.
#pragma once

#include "base/planes.h"
#include "base/pool.h"
#include "base/walks.h"

namespace linattn::mlstm {

// Tensors of tokens are [B, T, H], and states are [N, H, 1]. The logits i and f and their gradients
// may be in half precision. All others have `dtype`.
struct GatesProblem {
  DType dtype = DType::kFloat32;
  int heads = 0;
  Sequences sequences;
  Mask mask;
  Pool pool;
  bool backward = false;

  Planes i, f;
  Planes initial;  // absent is zeros
  Planes m;        // a backward call reads what the forward call gave
  Planes g, weight;
  Planes final;  // in a step, the same as `initial`

  struct {
    Planes m, g, weight, final;
    Planes i, f, initial;
  } grad;

  // A task is one head of a sequence, or of the tokens after the last packed one.
  LINATTN_INLINE std::int64_t tasks() const {
    return (sequences.count + (sequences.offsets ? 1 : 0)) * heads;
  }
};

// Where a row of the output is: in the batch, and in tokens and heads in their order in memory.
struct RowIndex {
  std::int64_t batch, outer;
  int inner;

  LINATTN_INLINE std::byte* in(const Planes& tensor) const {
    return tensor.at(batch, outer, inner);
  }
};

// Each tensor has a row of adjacent columns for each RowIndex. m and its gradient have one column,
// in the state dtype. All others have the numerator's dtype.
struct OutputProblem {
  std::int64_t batch = 0, outer = 0;
  int inner = 0;
  int width = 0;              // of the numerator and the output
  int denominator_width = 0;  // only the first column counts
  double eps = 0;
  bool backward = false;

  Planes numerator, denominator, m, out;

  struct {
    Planes out, numerator, denominator, m;
  } grad;

  LINATTN_INLINE std::int64_t rows() const { return batch * outer * inner; }

  LINATTN_INLINE RowIndex row(std::int64_t number) const {
    const std::int64_t above = number / inner;
    return {above / outer, above % outer, static_cast<int>(number % inner)};
  }
};

}  // namespace linattn::mlstm
