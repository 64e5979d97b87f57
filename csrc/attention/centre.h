// The centre c that a normalised backward pass subtracts from the values, on any back end.
//
// Any c gives the same gradients, if the states are shifted to match:
//
//   S' = S - z c^T          dz' = dz + dS c
//
// but dq and dk lose the fewest digits when c is the mean of the values that the queries see. In a
// non-causal call that is the final state's mean, which the forward pass saves. A causal query must
// not depend on later tokens, whose size may swamp it, so there the centre moves from span to span.
// The forward sweep chooses each span's centre and stores it for the reverse sweep. A segment's sum
// keeps the last centre of its sweep, in plan.sum_centres, and the scan shifts the running total
// from one sum's centre to the next.
#pragma once

#include "attention/spans.h"

namespace linattn::attention {

// The centre of a non-causal backward pass, or null. Here and below, null stands for zero.
template <class T>
LINATTN_INLINE const T* fixed_centre(const Problem& problem, const Task& task) {
  if (!is_centred(problem) || problem.causal || !problem.centre) return nullptr;
  return problem.centre.at<T>(task.sequence, task.head);
}

// The centre by which a route's first state is shifted, unless that state is the caller's.
template <class T>
LINATTN_INLINE const T* first_centre(const Problem& problem, const Plan& plan, const Route& route) {
  if (route.source >= 0 && moves_centre(problem))
    return plan.sum_centres.at<T>(route.source, route.task.head);
  return fixed_centre<T>(problem, route.task);
}

// Whether a route must shift the caller's state to fixed_centre() before it begins.
LINATTN_INLINE bool must_centre(const Problem& problem, const Route& route) {
  return is_centred(problem) && !problem.causal && route.source == Route::kCallers;
}

// Whether a route must shift its last state back to zero before it stores it.
LINATTN_INLINE bool must_uncentre(const Problem& problem, const Route& route) {
  return is_centred(problem) && route.sweep == Sweep::kReverse && route.target < 0;
}

// Where a span's centre is kept. Of a forward sum's centres only the last is needed later.
template <class T>
LINATTN_INLINE T* stored_centre(const Plan& plan, const Route& route, const Span& span) {
  if (route.target >= 0 && route.sweep == Sweep::kForward)
    return plan.sum_centres.at<T>(route.target, route.task.head);
  return plan.span_centres.at<T>(span.index, route.task.head);
}

// A span's centre is the key-weighted mean of the values in the state. Each key channel counts by
// the share s_k of it that survives the span's decay, since what the span's last query has
// forgotten must not swamp that query. The rest of the weight goes to the mean m of a Sample:
//
//   c = (sum_k s_k sign(z_k) S_k + (total - kept) m) / total
//   kept = sum_k s_k |z_k|          total = sum_k |z_k| + |phi(k)_k|
//
// The span's first key is in `total` so that a state of negligible weight has negligible say.
template <class T>
struct CentreWeights {
  T kept = 0;
  T total = 0;

  LINATTN_INLINE void add_channel(T z, T key_feature, T survives) {
    kept += survives * magnitude(z);
    total += magnitude(z) + magnitude(key_feature);
  }

  LINATTN_INLINE static T row_weight(T z, T survives) { return z < 0 ? -survives : survives; }

  // A long memory does without the sample, and so without any token that a query cannot see.
  LINATTN_INLINE bool needs_sample() const { return !(kept > total * T(0.98)); }

  // `rows` is the weighted sum of the rows of S', which is shifted by `old_centre`.
  template <class Lanes>
  LINATTN_INLINE Lanes centre(Lanes rows, Lanes old_centre, Lanes sample_mean) const {
    if (!needs_sample()) return old_centre + rows / kept;
    if (total == 0) return sample_mean;
    return (rows + old_centre * kept + sample_mean * (total - kept)) / total;
  }
};

// Tokens spread evenly over a span's first kSpan, from the first that is not ignored. Their mean
// leaves out those whose value is over four times as large as the smallest. So it is never much
// larger than any of them: a query can do without seeing the others.
class Sample {
 public:
  static constexpr int kMaxSize = 32;

  LINATTN_INLINE Sample(const Problem& problem, const Task& task, const Span& span)
      : tokens_(span.tokens) {
    while (tokens_.size() > 0 && problem.mask.ignores(task.batch, tokens_.begin)) ++tokens_.begin;
    tokens_ = tokens_.slice(0, kSpan);
  }

  LINATTN_INLINE int size() const {
    return static_cast<int>(lesser<std::int64_t>(tokens_.size(), kMaxSize));
  }

  LINATTN_INLINE std::int64_t token(int i) const {
    const int last = static_cast<int>(tokens_.size()) - 1;
    return tokens_.begin + (last < kMaxSize ? i : i * last / (kMaxSize - 1));
  }

  // norms[i] is the sum of token(i)'s |v|, or NaN if it is ignored. Returns a bit for each token of
  // the mean.
  template <class T>
  LINATTN_INLINE std::uint32_t members(const T* norms) const {
    T smallest = T(1e37);
    for (int i = 0; i < size(); ++i) smallest = norms[i] < smallest ? norms[i] : smallest;
    std::uint32_t bits = 0;
    for (int i = 0; i < size(); ++i) bits |= norms[i] <= 4 * smallest ? 1U << i : 0;
    return bits;
  }

 private:
  Range tokens_;
};

// The log of `survives`, from a channel's total log decay. That is unchecked, and may be NaN.
template <class T>
LINATTN_INLINE T log_survival(double log_decay) {
  return log_decay < 0 ? T(log_decay) : 0;
}

}  // namespace linattn::attention
