// The end of a chunk on tensor cores: each thread finishes its pieces of the result and stores
// them.
#pragma once

#include "cuda/tensor_core_block.cuh"

namespace linattn::cuda {

template <DType kDType, class S, Role kRole>
class TensorCoreResults : public TensorCoreBlock<kDType, S, kRole> {
  using Base = TensorCoreBlock<kDType, S, kRole>;

 public:
  using Base::Base;

 protected:
  using Base::kLeavesTerms, Base::kLikeResult, Base::kSweep;
  using Base::problem_, Base::route_, Base::scratch_, Base::results_, Base::inputs_,
      Base::reader_dots_;
  using typename Base::Piece, typename Base::Stage, typename Base::Tokens;

  LINATTN_DEVICE void store_results(const Tokens& chunk, Stage& stage, bool causal) {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      Floats result = scratch_.sums[0].piece(tile);
      if constexpr (kRole == Role::kOutput) {
        const float weight = output_weight(stage, tile, causal);
        result = Floats::of([&](int e) { return result[e] * weight; });
      } else if constexpr (has_features(kLikeResult)) {
        const auto features = PieceFeatures<S>::of(problem_.feature_map, inputs_[tile]);
        // As the other sweep's operand has them, so that the two sweeps' terms cancel.
        const Piece operand = Piece::from(features.y);
        const Floats rounded = Floats::of([&](int e) { return operand[e]; });
        float own = kLeavesTerms ? scratch_.own_scores[S::piece_row(tile)] : 0;
        if constexpr (kRole == Role::kQueryGrad)
          own = weigh(chunk, stage, tile, kLeavesTerms ? rounded : features.y, result, own);
        if constexpr (kLeavesTerms) {
          if (problem_.grad.log_decay) leave_decay_term(chunk, stage, tile, rounded, result);
          const Piece value = stage.values.piece(tile);
          result = Floats::of([&](int e) { return result[e] + own * value[e]; });
        }
        result = features.backward(problem_.feature_map, result);
      }
      const bool ignored = is_masked(kLikeResult) && stage.tokens[S::piece_row(tile)].ignored;
      results_.store(chunk, tile, ignored ? Piece{} : Piece::from(result));
    }
  }

 private:
  LINATTN_DEVICE float output_weight(const Stage& stage, int tile, bool causal) const {
    if (!problem_.normalize) return static_cast<float>(problem_.scale);
    float query_dot_z = S::sum_row(reader_dots_[tile]);
    if constexpr (S::kDecays) query_dot_z *= stage.decay.readers[S::piece_row(tile)];
    for (int j = 0; causal && j <= tile; ++j)
      query_dot_z += scratch_.score_sums[j][S::piece_row(tile)];
    return problem_.template output_weight<float>(query_dot_z);
  }

  // Turns u = S d(out) into dq, and saves the token's weights for the reverse sweep. With decay u
  // lacks `own` times the token's key, and this returns that factor for dq.
  LINATTN_DEVICE float weigh(const Tokens& chunk, Stage& stage, int tile, const Floats& query,
                             Floats& u, float own) {
    if (!problem_.normalize) {
      const auto scale = static_cast<float>(problem_.scale);
      u = Floats::of([&](int e) { return u[e] * scale; });
      return own * scale;
    }
    const Floats z = scratch_.sums[1].piece(tile);
    float query_dot_z = dot(query, z);
    float query_dot_u = dot(query, u);
    if constexpr (kLeavesTerms) {
      const float query_dot_key = dot(query, Piece(stage.values.piece(tile)));
      query_dot_z += query_dot_key;
      query_dot_u += query_dot_key * own;
    }
    const TokenWeights<float> token = problem_.token_weights(
        S::sum_row(query_dot_z), S::sum_row(query_dot_u), S::sum_row(reader_dots_[tile]));
    if (leads_row(chunk, tile))
      *at<TokenWeights<float>>(problem_.grad.weights, chunk, tile) = token;
    u = Floats::of([&](int e) { return token.weight * u[e] + token.denominator_grad * z[e]; });
    return token.weight * own + token.denominator_grad;
  }

  LINATTN_DEVICE void leave_decay_term(const Tokens& chunk, const Stage& stage, int tile,
                                       const Floats& features, const Floats& grad) const {
    const float term = S::sum_row(dot(features, grad));
    const bool ignored = is_masked(kLikeResult) && stage.tokens[S::piece_row(tile)].ignored;
    if (!leads_row(chunk, tile)) return;
    leave_term(problem_, kSweep, ignored ? 0 : term,
               *at<float>(problem_.grad.log_decay, chunk, tile));
  }

  // Whether this thread acts for the token of its piece.
  LINATTN_DEVICE static bool leads_row(const Tokens& chunk, int tile) {
    return S::piece_column() == 0 && S::piece_row(tile) < chunk.size();
  }

  template <class Element>
  LINATTN_DEVICE Element* at(const Rows& rows, const Tokens& chunk, int tile) const {
    return rows.at<Element>(route_.task.batch, route_.task.head, chunk.token(S::piece_row(tile)));
  }
};

}  // namespace linattn::cuda
