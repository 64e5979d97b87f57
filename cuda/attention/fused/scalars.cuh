// The single numbers of a chunk's tokens, on their way from global memory to a Stage.
#pragma once

#include "cuda/attention/fused/layout.cuh"

namespace linattn::cuda::attention {

// The block's last threads take a token each, since its first warps have the most scores. Nothing
// is computed from the numbers before publish(), so that their loads need not be waited for.
template <class V, bool kReads, bool kWrites>
class TokenScalars {
  using S = typename V::Shape;

 public:
  LINATTN_DEVICE TokenScalars(const Problem& problem, const Task& task,
                              const typename V::Tokens& first)
      : problem_(problem),
        task_(task),
        saved_(problem.grad.weights, task.batch, task.head, first, row()) {}

  // Takes the chunks in order.
  LINATTN_DEVICE void load(const typename V::Tokens& chunk) {
    if (!has_work()) return;
    weights_ = {};
    ignored_ = false;
    if (row() >= chunk.size()) return;
    const std::int64_t token = chunk.token(row());
    // In a non-causal call a chunk is of queries or of keys, and only keys have a mask.
    if ((kReverse ? kReads : kWrites) || problem_.ignores_queries)
      ignored_ = problem_.mask.ignores(task_.batch, token);
    if (kReverse && kWrites) {
      weights_ = problem_.normalize ? *saved_.next() : TokenWeights<float>::unnormalized(problem_);
    }
  }

  LINATTN_DEVICE void publish(Stage<V>& stage) const {
    if (!has_work()) return;
    stage.ignored[row()] = ignored_;
    if (kReverse) stage.weights[row()] = weights_.weight;
    if (V::kRole == Role::kKeyGrad) stage.biases[row()] = problem_.normalize ? weights_.bias() : 0;
  }

 private:
  static constexpr bool kReverse = V::kSweep == Sweep::kReverse;

  LINATTN_DEVICE static int row() { return thread_index() - (S::kThreads - S::kChunk); }

  LINATTN_DEVICE bool has_work() const {
    return row() >= 0 && (kReverse || problem_.mask.data != nullptr);
  }

  const Problem& problem_;
  const Task& task_;
  RowCursor<TokenWeights<float>, S::kChunk> saved_;  // the weights that dq's sweep has left
  TokenWeights<float> weights_ = {};
  bool ignored_ = false;
};

}  // namespace linattn::cuda::attention
