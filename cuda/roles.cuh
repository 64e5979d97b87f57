// Every result is the same chunked product, with the tensors cast in different parts:
//
//   result_i = reader_i^T M + sum_{j <= i} weight_j (reader_i . key_j + bias_j) value_j
//   M       += sum_j weight_j key_j value_j^T
//
//   role          reader    key       value     M       sweep
//   kOutput       phi(q)    phi(k)    v         S       forward
//   kQueryGrad    d(out)    v         phi(k)    S^T     forward
//   kValueGrad    phi(k)    phi(q)    d(out)    dS      reverse
//   kKeyGrad      v         d(out)    phi(q)    dS^T    reverse
//   kErasureGrad  -dv       v         phi(k)    S^T     forward, j < i
//
// Forward sweeps have weights of 1, and only kKeyGrad has a bias. In the backward pass v is
// centred. A reverse sweep loads its chunks back to front, so j <= i holds there too.
// The last role is the rest of the key's gradient under the delta rule; see general_delta.cuh.
//
// Decay acts in steps: step 0 on the state, then row 0 writes and reads, then step 1, and so on to
// a step after the last row. Every factor is a product of steps, so nothing is divided and -inf is
// an ordinary gate.
#pragma once

#include "core/decay_grad.h"
#include "cuda/launch.h"
#include "cuda/warp.cuh"

namespace linattn::cuda {

enum class Role : std::uint8_t { kOutput, kQueryGrad, kValueGrad, kKeyGrad, kErasureGrad };
enum class Input : std::uint8_t { kQuery, kKey, kValue, kGradOut, kErased };

struct Cast {
  Input reader;
  Input key;
  Input value;
  Input like_result;  // has the result's shape and mask; a gradient goes back through its phi
};

LINATTN_INLINE constexpr Cast cast_of(Role role) {
  if (role == Role::kOutput) return {Input::kQuery, Input::kKey, Input::kValue, Input::kGradOut};
  if (role == Role::kQueryGrad) return {Input::kGradOut, Input::kValue, Input::kKey, Input::kQuery};
  if (role == Role::kValueGrad) return {Input::kKey, Input::kQuery, Input::kGradOut, Input::kValue};
  if (role == Role::kKeyGrad) return {Input::kValue, Input::kGradOut, Input::kQuery, Input::kKey};
  return {Input::kErased, Input::kValue, Input::kKey, Input::kKey};
}

LINATTN_INLINE constexpr Sweep sweep_of(Role role) {
  return role == Role::kValueGrad || role == Role::kKeyGrad ? Sweep::kReverse : Sweep::kForward;
}

// Row r's gate is the step before it forward in time, and the one after it in reverse. The step
// that is left over is 1.
LINATTN_INLINE constexpr int first_gated_step(Sweep sweep) {
  return sweep == Sweep::kForward ? 0 : 1;
}

LINATTN_INLINE constexpr bool has_features(Input input) {
  return input == Input::kQuery || input == Input::kKey;
}

LINATTN_INLINE constexpr bool is_masked(Input input) {
  return input == Input::kKey || input == Input::kValue;
}

LINATTN_INLINE constexpr bool transposes_state(Role role) {
  return has_features(cast_of(role).value);
}

LINATTN_INLINE int width_of(const Problem& problem, Input input) {
  return has_features(input) ? problem.key_dim : problem.value_dim;
}

LINATTN_DEVICE const Rows& rows_of(const Problem& problem, Input input) {
  if (has_features(input)) return input == Input::kQuery ? problem.query : problem.key;
  if (input == Input::kErased) return problem.grad.exact_value;
  return input == Input::kValue ? problem.value : problem.grad.out;
}

LINATTN_DEVICE const Rows& results_of(const Problem& problem, Role role) {
  if (role == Role::kOutput) return problem.out;
  if (role == Role::kQueryGrad) return problem.grad.query;
  return role == Role::kValueGrad ? problem.grad.value : problem.grad.key;
}

// The two jobs of a keys' task are neighbours, so they run together and share the L2 cache.
LINATTN_INLINE Role role_of(const Work& work, std::int64_t job) {
  const bool second = work.problem.beta ? work.part == 1 : job % 2 == 1;
  if (work.pass == Pass::kKeyGrad) return second ? Role::kKeyGrad : Role::kValueGrad;
  if (work.pass == Pass::kQueryGrad) return work.part == 1 ? Role::kErasureGrad : Role::kQueryGrad;
  return work.pass == Pass::kSumQueries ? Role::kKeyGrad : Role::kOutput;
}

LINATTN_DEVICE Route route_of(const Work& work, std::int64_t job) {
  return route_of(work.problem, work.plan, work.pass, jobs_per_task(work) == 2 ? job / 2 : job);
}

// Whether a job stops at the marks of core/decay_grad.h.
LINATTN_DEVICE bool passes_marks(const Problem& problem, const Route& route, Role role) {
  return problem.grad.log_decay && route.target < 0 &&
         (role == Role::kQueryGrad || role == Role::kKeyGrad);
}

// Up to kCapacity tokens of a range, in the order of a sweep. Chunks past the last are empty.
template <int kCapacity>
struct Chunk {
  std::int64_t first;
  std::int64_t remaining;  // from the first on
  int direction;

  LINATTN_DEVICE static Chunk first_of(Range tokens, Sweep sweep) {
    return sweep == Sweep::kForward ? Chunk{tokens.begin, tokens.size(), 1}
                                    : Chunk{tokens.end - 1, tokens.size(), -1};
  }

  LINATTN_DEVICE Chunk next(int count = 1) const {
    return {token(count * kCapacity), remaining - count * kCapacity, direction};
  }

  LINATTN_DEVICE int size() const {
    return static_cast<int>(clamped<std::int64_t>(remaining, 0, kCapacity));
  }
  LINATTN_DEVICE std::int64_t token(int row) const { return first + direction * row; }
};

// What a role needs to know of one token beyond its rows.
template <class T>
struct Token {
  T weight = 0;
  T bias = 0;
  bool ignored = false;
};

template <class T, int kCapacity>
LINATTN_DEVICE Token<T> load_token(const Problem& problem, const Task& task, Role role,
                                   const Chunk<kCapacity>& chunk, int row, bool reads,
                                   bool writes) {
  Token<T> token;
  if (row >= chunk.size()) return token;
  const bool forward = sweep_of(role) == Sweep::kForward;
  // In a non-causal call a chunk is of queries or of keys, and only keys have a mask.
  if (forward ? writes : reads) token.ignored = problem.mask.ignores(task.batch, chunk.token(row));
  token.weight = forward ? 1 : T(problem.scale);
  if (!forward && writes && problem.normalize) {
    const auto saved =
        *problem.grad.weights.at<TokenWeights<T>>(task.batch, task.head, chunk.token(row));
    token.weight = saved.weight;
    if (role == Role::kKeyGrad && saved.weight != 0)
      token.bias = saved.denominator_grad / saved.weight;
  }
  return token;
}

}  // namespace linattn::cuda
