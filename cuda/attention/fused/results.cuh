// The end of a chunk: each thread takes its vectors of the accumulated sums through the normaliser
// or phi's derivative, and stores them.
#pragma once

#include "cuda/attention/fused/features.cuh"
#include "cuda/attention/fused/layout.cuh"

namespace linattn::cuda::attention {

template <class V>
class ResultWriter {
  using S = typename V::Shape;
  using Half = typename V::Half;
  using Vectors = Floats[S::kTokenTiles];

 public:
  LINATTN_DEVICE ResultWriter(const Problem& problem, const Task& task,
                              const typename V::Tokens& first)
      : problem_(problem),
        inputs_(V::inputs(problem_, task, V::kTarget, first)),
        results_(V::results(problem_, task, first)),
        weights_(problem_.grad.weights, task.batch, task.head, first, own_row()),
        blends_(problem_.grad.blends, task.batch, task.head, first, own_row()),
        denominators_(problem_.denominators, task.batch, task.head, first, own_row()) {}

  // Starts to load the q or k whose gradient this is, well before store() needs it.
  LINATTN_DEVICE void load_targets(int size) {
    const bool needed = problem_.feature_map != FeatureMap::kIdentity ||
                        (V::kRole == Role::kQueryGrad && problem_.normalize);
    if (has_features(V::kTarget)) inputs_.load(needed ? size : 0, targets_);
  }

  // Takes the sums, and all that store() needs of the stage. A barrier must come between the two.
  template <bool kLogs, bool kCausal>
  LINATTN_DEVICE void take(int size, Stage<V>& stage, const typename V::Accumulators& sums) {
    size_ = size;
    if (V::kSweep == Sweep::kForward && problem_.normalize) dot_readers<kLogs>(stage);
    if (V::kRole == Role::kOutput) weigh_outputs<kCausal>();
    S::for_each_tile(
        [&](int tile) { rows_[tile].ignored = stage.ignores(problem_, V::kTarget, tile); });
    S::for_each_tile([&](int tile) { shared().sweep.results.store_transposed(tile, sums[tile]); });
  }

  // Stores the chunk that was taken last, if any.
  LINATTN_DEVICE void store() {
    if (size_ == 0) return;
    Vectors sums;
    S::for_each_tile([&](int tile) { sums[tile] = shared().sweep.results.vector(tile); });
    if constexpr (V::kRole == Role::kOutput) {
      S::for_each_tile([&](int tile) { sums[tile] = times(sums[tile], rows_[tile].weight); });
    } else if constexpr (has_features(V::kTarget)) {
      with_feature_map(problem_.feature_map,
                       [&]<FeatureMap kMap>() { make_target_grads<kMap>(sums); });
    }
    Half rounded[S::kTokenTiles];
    S::for_each_tile(
        [&](int tile) { rounded[tile] = rows_[tile].ignored ? Half{} : Half::from(sums[tile]); });
    results_.store(size_, rounded);
  }

 private:
  // What a thread keeps of the token of each of its vectors. A role uses only some of it.
  struct Row {
    float reader_dot;  // this thread's share of q . z, or of d(out) . centre
    float weight;      // of the output
    bool ignored;
  };

  LINATTN_DEVICE static SharedMemory<V>& shared() { return SharedMemory<V>::get(); }

  LINATTN_DEVICE static int own_row() { return S::vector_row(S::own_tile()); }

  LINATTN_DEVICE static Floats times(const Floats& x, float factor) {
    return Floats::of([&](int e) { return x[e] * factor; });
  }

  template <bool kLogs>
  LINATTN_DEVICE void dot_readers(Stage<V>& stage) {
    const Floats other = S::vector_of(V::kRole == Role::kOutput ? shared().z : shared().centre);
    S::for_each_tile([&](int tile) {
      rows_[tile].reader_dot =
          dot(expanded<kLogs, V::kReader>(Half(stage.readers.vector(tile))), other);
    });
  }

  template <bool kCausal>
  LINATTN_DEVICE void weigh_outputs() {
    if (!problem_.normalize) {
      S::for_each_tile([&](int tile) { rows_[tile].weight = scale_; });
      return;
    }
    const int row = own_row();
    float query_dot_z = S::sum_own_row([&](int tile) { return rows_[tile].reader_dot; });
    S::for_each_tile([&](int j) {
      if (kCausal && j <= S::own_tile()) query_dot_z += shared().sweep.scores.row_sums[j][row];
    });
    float* saved = denominators_.next();
    if (problem_.denominators && S::is_first_owner() && row < size_) *saved = query_dot_z;
    const float weight = output_weight<float>(problem_, query_dot_z);
    S::for_each_tile([&](int tile) { rows_[tile].weight = S::from_owner(tile, weight); });
  }

  // dq from u = S d(out), or dk from the gradient of phi(k).
  template <FeatureMap kMap>
  LINATTN_DEVICE void make_target_grads(Vectors& sums) {
    VectorFeatures<S, kMap> features[S::kTokenTiles];
    S::for_each_tile(
        [&](int tile) { features[tile] = VectorFeatures<S, kMap>::of(targets_[tile]); });
    if constexpr (V::kRole == Role::kQueryGrad) weigh_query_grads(features, sums);
    S::for_each_tile([&](int tile) { sums[tile] = features[tile].backward(sums[tile]); });
  }

  // Turns u into the gradient of phi(q); see normalizer.h. It saves the tokens' weights for the
  // reverse sweep.
  template <class Features>
  LINATTN_DEVICE void weigh_query_grads(const Features (&queries)[S::kTokenTiles], Vectors& u) {
    if (!problem_.normalize) {
      S::for_each_tile([&](int tile) { u[tile] = times(u[tile], scale_); });
      return;
    }
    Vectors z;
    TokenDots<float> shares[S::kTokenTiles];
    S::for_each_tile([&](int tile) {
      const Floats& query = queries[tile].y;
      z[tile] = shared().sweep.token_z.vector(tile);
      shares[tile] = {dot(query, z[tile]), dot(query, u[tile]), rows_[tile].reader_dot};
    });
    const Blend<float>* blend = blends_.next();
    const auto own = TokenWeights<float>::normalized(
        problem_,
        {S::sum_own_row([&](int tile) { return shares[tile].query_dot_z; }),
         S::sum_own_row([&](int tile) { return shares[tile].query_dot_u; }),
         S::sum_own_row([&](int tile) { return shares[tile].grad_dot_centre; })},
        problem_.grad.blends && own_row() < size_ ? *blend : Blend<float>{});
    TokenWeights<float>* saved = weights_.next();
    if (S::is_first_owner() && own_row() < size_) *saved = own;
    S::for_each_tile([&](int tile) {
      const TokenWeights<float> token{S::from_owner(tile, own.weight),
                                      S::from_owner(tile, own.denominator_grad)};
      u[tile] = Floats::of(
          [&](int e) { return token.weight * u[tile][e] + token.denominator_grad * z[tile][e]; });
    });
  }

  const Problem& problem_;
  typename V::Global inputs_, results_;
  RowCursor<TokenWeights<float>, S::kChunk> weights_;
  RowCursor<Blend<float>, S::kChunk> blends_;
  RowCursor<float, S::kChunk> denominators_;
  const float scale_ = static_cast<float>(problem_.scale);
  int size_ = 0;  // of the chunk that was taken last
  Row rows_[S::kTokenTiles] = {};
  Half targets_[S::kTokenTiles] = {};  // before phi
};

}  // namespace linattn::cuda::attention
