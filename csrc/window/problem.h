// The softmax part of one call of windowed attention, as the kernels see it. Its output is called
// `near`. The linear part is a call of linear attention, which runs first and leaves its output,
// `far`, and `denominators`.
#pragma once

#include "window/history.h"

namespace linattn::window {

inline constexpr int kMaxWidth = 1024;  // of K and of V

enum class Pass : std::uint8_t {
  kOutput,
  kAdvance,  // a step's tokens enter the pool
  kStep,     // both of these for one token, in a call that is neither packed nor invariant
  // The backward passes, in their order. With p a key's share of a query's weights, and
  // delta = d(out) . out, a score's gradient is ds = p (d(out) . v - delta).
  kDeltas,     // each query's QueryTerms, and its Blend for the linear part
  kSinkGrad,   // kKeyGrad for the sinks. All queries see them, so each task takes only some.
  kQueryGrad,  // dq += scale sum ds k
  kKeyGrad,    // dk += scale sum ds q, and dv += sum p d(out)
};

LINATTN_INLINE constexpr bool owns_keys(Pass pass) {
  return pass == Pass::kSinkGrad || pass == Pass::kKeyGrad;
}

// The passes add to these, each in the dtype of its operand.
struct Gradients {
  Rows query;       // a head for each output head
  HistoryRows key;  // a head for each value head, as have all below
  HistoryRows value;
  Rows sink_key;  // [N * sink_parts, H, sinks, K]
  Rows sink_value;
  int sink_parts = 1;

  Rows out;
  // kDeltas writes these two, in the state dtype.
  Rows terms;   // QueryTerms
  Rows blends;  // absent without a linear part
};

struct Problem {
  DType dtype = DType::kFloat32;
  int heads = 0;  // of the output
  double scale = 1;
  double eps = 0;  // the softmax part's weight if it has neither sinks nor a window
  Layout layout;

  Rows query;
  HistoryRows key;
  HistoryRows value;
  Rows out;

  // The linear part's output and phi(q) . z; absent without one. `far` may be `out` itself.
  Rows far;
  Rows denominators;
  double log_weight = 0;
  const void* head_log_weights = nullptr;  // added to it; dense [heads] in the state dtype

  // What a forward pass saves for the backward passes, if they are there: the output of the softmax
  // part alone, and each token's Mix.
  Rows near;
  Rows mixes;

  Gradients grad;

  bool is_invariant = false;  // see attention/problem.h

  std::int64_t* step_lengths = nullptr;  // layout.lengths, which a step updates
  bool ring = false;  // whether a step turns a state that is in order, or moves its rows

  // Of the output heads, how many neighbours share a value head.
  LINATTN_INLINE int group() const { return value.tokens.sharing; }
};

}  // namespace linattn::window
