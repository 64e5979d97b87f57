// The centre c that a normalised backward pass subtracts from the values, on any back end.
//
// Any c gives the same gradients, if the states are shifted to match:
//
//   S' = S - z c^T          dz' = dz + dS c
//
// but dq and dk lose the fewest digits when c is the mean of the values that the queries see. In a
// non-causal call that is the final state's mean, which the forward pass saves. A causal query must
// not depend on later tokens, whose size may swamp it, so there the centre moves from span to span.
// The forward sweep chooses each span's centre and stores it for the reverse sweep.
#pragma once

#include "attention/spans.h"

namespace linattn::attention {

// The centre of a non-causal backward pass, or null. The segments' sums are shifted by it.
template <class T>
LINATTN_INLINE const T* fixed_centre(const Problem& problem, const Task& task) {
  if (!is_centred(problem) || problem.causal) return nullptr;
  return problem.centre.at<T>(task.sequence, task.head);
}

// Whether a route must shift its last state back before it stores it.
LINATTN_INLINE bool ends_uncentred(const Problem& problem, const Route& route) {
  return is_centred(problem) && route.sweep == Sweep::kReverse &&
         (problem.causal || route.target < 0);
}

// The token that joins the state's mean: the span's first, or for an empty state the first that is
// not ignored. Every query of the span that sees anything sees it. The range is empty if there is
// none.
LINATTN_INLINE Range centre_token(const Problem& problem, const Task& task, const Span& span,
                                  bool state_is_empty) {
  const std::int64_t end = state_is_empty ? span.tokens.end : span.tokens.begin + 1;
  std::int64_t token = span.tokens.begin;
  while (token < end && problem.mask.ignores(task.batch, token)) ++token;
  return {token, lesser(token + 1, end)};
}

// A span's centre is the key-weighted mean of the values in the state and of centre_token()'s. Each
// key channel counts by the share of it that `survives` the span's decay: what the span's last
// query has forgotten must not swamp that query. A short memory, where little cancels, thus gets c
// near 0.
template <class T>
struct CentreWeights {
  T state = 0;
  T token = 0;
  T total = 0;

  LINATTN_INLINE void add_channel(T z, T key_feature, T survives) {
    state += survives * magnitude(z);
    token += survives * magnitude(key_feature);
    total += magnitude(z) + magnitude(key_feature);
  }

  // The weight of a channel's row of S'.
  LINATTN_INLINE static T row_weight(T z, T survives) { return z < 0 ? -survives : survives; }

  // `rows` is the weighted sum of the rows of S', which is shifted by `old_centre`.
  template <class Lanes>
  LINATTN_INLINE Lanes centre(Lanes rows, Lanes old_centre, Lanes value) const {
    return total == 0 ? Lanes{} : (rows + old_centre * state + value * token) / total;
  }
};

// The log of `survives`, from a channel's total log decay. That is unchecked, and may be NaN.
template <class T>
LINATTN_INLINE T log_survival(double log_decay) {
  return log_decay < 0 ? T(log_decay) : 0;
}

}  // namespace linattn::attention
