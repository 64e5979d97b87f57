// Every result is the same chunked product, with other tensors as its three operands. Token j
// writes its content under its selector, and token i reads the contents whose selectors match its
// reader:
//
//   result_i = reader_i^T M + sum_{j <= i} weight_j (reader_i . selector_j + bias_j) content_j
//   M       += sum_j weight_j selector_j content_j^T
//
//   role          reader    selector  content   M       sweep
//   kOutput       phi(q)    phi(k)    v         S       forward
//   kQueryGrad    d(out)    v         phi(k)    S^T     forward
//   kValueGrad    phi(k)    phi(q)    d(out)    dS      reverse
//   kKeyGrad      v         d(out)    phi(q)    dS^T    reverse
//   kErasureGrad  -dv       v         phi(k)    S^T     forward, j < i
//
// Forward sweeps have weights of 1, and only kKeyGrad has a bias. In the backward pass v is
// centred. A reverse sweep loads its chunks back to front, so j <= i holds there too.
// The last role is the part of the key's gradient that only the delta rule has.
//
// With decay, gate 0 acts on the state, then row 0 writes and reads, then gate 1 acts, and so on to
// a gate after the last row. A gate is its token's exp(g). Every factor is a product of gates, so
// nothing is divided and -inf is an ordinary g.
#pragma once

#include "attention/decay_grad.h"
#include "attention/normalizer.h"
#include "attention/rules/additive.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/token_chunk.cuh"

namespace linattn::cuda::attention {

enum class Input : std::uint8_t { kQuery, kKey, kValue, kGradOut, kErased, kGate };

struct Operands {
  Input reader;
  Input selector;
  Input content;
  // The result has this input's shape and mask. A gradient is this input's, and goes back through
  // its phi.
  Input target;
};

LINATTN_INLINE constexpr Operands operands_of(Role role) {
  if (role == Role::kOutput) return {Input::kQuery, Input::kKey, Input::kValue, Input::kGradOut};
  if (role == Role::kQueryGrad) return {Input::kGradOut, Input::kValue, Input::kKey, Input::kQuery};
  if (role == Role::kValueGrad) return {Input::kKey, Input::kQuery, Input::kGradOut, Input::kValue};
  if (role == Role::kKeyGrad) return {Input::kValue, Input::kGradOut, Input::kQuery, Input::kKey};
  return {Input::kErased, Input::kValue, Input::kKey, Input::kKey};
}

LINATTN_INLINE constexpr Sweep direction_of(Role role) {
  return role == Role::kValueGrad || role == Role::kKeyGrad ? Sweep::kReverse : Sweep::kForward;
}

// The number of row 0's gate. Forward in time a row's gate acts before it, and in reverse after it.
// The gate that is left over is 1.
LINATTN_INLINE constexpr int first_gate(Sweep sweep) { return sweep == Sweep::kForward ? 0 : 1; }

LINATTN_INLINE constexpr bool has_features(Input input) {
  return input == Input::kQuery || input == Input::kKey;
}

// Whether an ignored token's row of the input counts as zeros, and its gradient is zeros.
LINATTN_INLINE bool is_masked(const Problem& problem, Input input) {
  return input == Input::kKey || input == Input::kValue || problem.ignores_queries;
}

LINATTN_INLINE constexpr bool transposes_state(Role role) {
  return has_features(operands_of(role).content);
}

LINATTN_INLINE int width_of(const Problem& problem, Input input) {
  return has_features(input) ? problem.key_dim : problem.value_dim;
}

// Input::kErased and Input::kGate are their rules' to load.
LINATTN_DEVICE const Rows& rows_of(const Problem& problem, Input input) {
  if (has_features(input)) return input == Input::kQuery ? problem.query : problem.key;
  return input == Input::kValue ? problem.value : problem.grad.out;
}

LINATTN_DEVICE const Rows& results_of(const Problem& problem, Role role) {
  if (role == Role::kOutput) return problem.out;
  if (role == Role::kQueryGrad) return problem.grad.query;
  return role == Role::kValueGrad ? problem.grad.value : problem.grad.key;
}

// The roles that read the state span by span; see attention/spans.h.
LINATTN_INLINE constexpr bool takes_spans(Role role) {
  return role == Role::kQueryGrad || role == Role::kKeyGrad;
}

// AdditiveRule without the code for raw gates, which only the delta rule has. Loops over many
// tokens stay short enough to unroll.
struct StoredDecayRule {
  template <class T>
  struct Decays : AdditiveRule::Decays<T> {
    GateReader<T> stored;

    LINATTN_INLINE Decays(const Problem& problem, std::int64_t batch, int head)
        : AdditiveRule::Decays<T>(problem, batch, head),
          stored(problem.log_decay, problem.mask, batch, head) {}

    LINATTN_INLINE T operator()(std::int64_t token, int channel) const {
      return stored(token, channel);
    }
    LINATTN_INLINE typename AdditiveRule::Decays<T>::Gate for_grad(std::int64_t token,
                                                                   int channel) const {
      return {(*this)(token, channel)};
    }
  };
};

// The sum of one channel's log decays, by a whole warp.
template <class T, class Rule = StoredDecayRule>
LINATTN_DEVICE double total_log_decay(const Problem& problem, const Task& task, Range tokens,
                                      int channel) {
  const typename Rule::template Decays<T> log_decay(problem, task.batch, task.head);
  double total = 0;
#pragma unroll 4
  for (std::int64_t token = tokens.begin + lane(); token < tokens.end; token += kWarp)
    total += log_decay(token, channel);
  return sum_lanes(total);
}

}  // namespace linattn::cuda::attention
