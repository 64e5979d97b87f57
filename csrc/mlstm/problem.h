// The two calls that turn linear attention into an mLSTM, as the kernels of every back end see
// them: the gates of its writes, and the divisor of its outputs.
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

// All tensors are [B, T, H]. The denominator and its gradient may be in half precision.
struct DivisorProblem {
  static constexpr std::int64_t kRun = 1024;  // the tokens of a task, which takes one head

  DType dtype = DType::kFloat32;
  std::int64_t batch = 0, length = 0;
  int heads = 0;
  double eps = 0;
  bool backward = false;

  Planes denominator, m, divisor;

  struct {
    Planes divisor, denominator, m;
  } grad;

  LINATTN_INLINE std::int64_t runs() const { return ceil_div(length, kRun); }
  LINATTN_INLINE std::int64_t tasks() const { return batch * runs() * heads; }
};

}  // namespace linattn::mlstm
