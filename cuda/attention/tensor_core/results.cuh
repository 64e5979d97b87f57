// The end of a chunk: each thread takes its vectors of the accumulated sums through the normaliser
// or phi's derivative, and stores them.
#pragma once

#include "cuda/attention/tensor_core/features.cuh"
#include "cuda/attention/tensor_core/layout.cuh"

namespace linattn::cuda::attention {

template <class V>
class ResultWriter {
  using S = typename V::Shape;
  using Tokens = typename V::Tokens;
  using Half = typename V::Half;

 public:
  LINATTN_DEVICE ResultWriter(const Work& work, const Task& task)
      : problem_(work.problem),
        plan_(work.plan),
        task_(task),
        targets_(V::global(rows_of(problem_, V::kTarget), problem_, task, V::kTarget)),
        results_(V::global(results_of(problem_, V::kRole), problem_, task, V::kTarget)) {}

  // Before the chunk writes: this thread's share of q . z, or of d(out) . centre.
  LINATTN_DEVICE void dot_readers(Stage<V>& stage) {
    const float* other = V::kRole == Role::kOutput ? shared().z : shared().centre;
#pragma unroll
    for (int tile = 0; V::kSweep == Sweep::kForward && tile < S::kTokenTiles; ++tile) {
      const Half reader = stage.readers.vector(tile);
      reader_dots_[tile] = dot(reader, S::vector_of(other));
    }
  }

  // Starts to load the q or k whose gradient this is, well before store() needs it.
  LINATTN_DEVICE void load_targets(const Tokens& chunk) {
#pragma unroll
    for (int tile = 0; has_features(V::kTarget) && tile < S::kTokenTiles; ++tile)
      target_vectors_[tile] = targets_.load(chunk, tile);
  }

  // A barrier must follow before store().
  LINATTN_DEVICE static void take(const typename V::Accumulators& sums) {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile)
      shared().sweep.results.store_transposed(tile, sums[tile]);
  }

  template <bool kCausal>
  LINATTN_DEVICE void store(const Tokens& chunk, Stage<V>& stage) const {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      Floats result = shared().sweep.results.vector(tile);
      if constexpr (V::kRole == Role::kOutput) {
        const float weight = weight_of_output<kCausal>(stage, tile);
        result = Floats::of([&](int e) { return result[e] * weight; });
      } else if constexpr (has_features(V::kTarget)) {
        result = target_grad(chunk, stage, tile, result);
      }
      results_.store(chunk, tile, is_ignored(stage, tile) ? Half{} : Half::from(result));
    }
  }

 private:
  LINATTN_DEVICE static SharedMemory<V>& shared() { return SharedMemory<V>::get(); }

  LINATTN_DEVICE static bool is_ignored(const Stage<V>& stage, int tile) {
    return is_masked(V::kTarget) && stage.tokens[S::vector_row(tile)].ignored;
  }

  template <bool kCausal>
  LINATTN_DEVICE float weight_of_output(const Stage<V>& stage, int tile) const {
    if (!problem_.normalize) return static_cast<float>(problem_.scale);
    float query_dot_z = S::sum_row(reader_dots_[tile]);
    if constexpr (V::kDecays) query_dot_z *= stage.decay.readers[S::vector_row(tile)];
    for (int j = 0; kCausal && j <= tile; ++j)
      query_dot_z += shared().sweep.scores.row_sums[j][S::vector_row(tile)];
    return output_weight<float>(problem_, query_dot_z);
  }

  // dq from u = S d(out), or dk from the gradient of phi(k). With decay, `sum` lacks the token's
  // pair with itself, which joins once the decay's gradient has its term.
  LINATTN_DEVICE Floats target_grad(const Tokens& chunk, Stage<V>& stage, int tile,
                                    Floats sum) const {
    const auto features = VectorFeatures<S>::of(problem_.feature_map, target_vectors_[tile]);
    if constexpr (V::kAddsDecayTerms) {
      // As the other sweep's operand has them, so that the two sweeps' terms cancel.
      const Half operand = Half::from(features.y);
      const Floats rounded = Floats::of([&](int e) { return operand[e]; });
      float diagonal = shared().sweep.scores.diagonal[S::vector_row(tile)];
      if constexpr (V::kRole == Role::kQueryGrad) weigh(chunk, stage, tile, rounded, sum, diagonal);
      if (problem_.grad.log_decay) add_term(chunk, stage, tile, S::sum_row(dot(rounded, sum)));
      const Half content = stage.contents.vector(tile);
      sum = Floats::of([&](int e) { return sum[e] + diagonal * content[e]; });
    } else if constexpr (V::kRole == Role::kQueryGrad) {
      float no_diagonal = 0;
      weigh(chunk, stage, tile, features.y, sum, no_diagonal);
    }
    return features.backward(problem_.feature_map, sum);
  }

  // Turns u into the gradient of phi(q), and the diagonal into its gradient; see normalizer.h. It
  // saves the token's weights for the reverse sweep.
  LINATTN_DEVICE void weigh(const Tokens& chunk, Stage<V>& stage, int tile, const Floats& query,
                            Floats& u, float& diagonal) const {
    if (!problem_.normalize) {
      const auto scale = static_cast<float>(problem_.scale);
      u = Floats::of([&](int e) { return u[e] * scale; });
      diagonal *= scale;
      return;
    }
    const Floats z = shared().sweep.token_z.vector(tile);
    TokenDots<float> share{dot(query, z), dot(query, u), reader_dots_[tile]};
    if constexpr (V::kAddsDecayTerms)
      share.add_own_write(dot(query, Half(stage.contents.vector(tile))), diagonal);
    const auto token = TokenWeights<float>::normalized(
        problem_, {S::sum_row(share.query_dot_z), S::sum_row(share.query_dot_u),
                   S::sum_row(share.grad_dot_centre)});
    if (acts_for_token(chunk, tile))
      *at<TokenWeights<float>>(problem_.grad.weights, chunk, tile) = token;
    u = Floats::of([&](int e) { return token.weight * u[e] + token.denominator_grad * z[e]; });
    diagonal = token.diagonal_grad(diagonal);
  }

  LINATTN_DEVICE void add_term(const Tokens& chunk, const Stage<V>& stage, int tile,
                               float term) const {
    if (is_ignored(stage, tile)) term = 0;
    if (acts_for_token(chunk, tile))
      add_decay_term(plan_, V::kSweep, term, *at<float>(problem_.grad.log_decay, chunk, tile));
  }

  // Of the threads that share a token's row, the first stores its single numbers.
  LINATTN_DEVICE static bool acts_for_token(const Tokens& chunk, int tile) {
    return S::vector_column() == 0 && S::vector_row(tile) < chunk.size();
  }

  template <class Element>
  LINATTN_DEVICE Element* at(const Rows& rows, const Tokens& chunk, int tile) const {
    return rows.at<Element>(task_.batch, task_.head, chunk.token(S::vector_row(tile)));
  }

  const Problem& problem_;
  const Plan& plan_;
  const Task& task_;
  const typename V::Global targets_, results_;
  Half target_vectors_[S::kTokenTiles] = {};  // before phi
  float reader_dots_[S::kTokenTiles] = {};
};

}  // namespace linattn::cuda::attention
