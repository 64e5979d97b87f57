// The end of a chunk in the general kernel: a warp finishes one token's row of the result. Each
// lane keeps to its own columns, so these steps need no barrier between them.
#pragma once

#include "cuda/attention/general/chunk.cuh"

namespace linattn::cuda::attention {

template <class T>
class ResultRow {
 public:
  LINATTN_DEVICE ResultRow(const GeneralChunk<T>& chunk, const GeneralTokens& tokens, int row)
      : values(chunk.result[row]),
        chunk_(chunk),
        problem_(chunk.problem),
        tokens_(tokens),
        row_(row) {}

  // Adds what the row reads from the chunk's earlier writers to what it has read from the state.
  LINATTN_DEVICE void gather() const {
    for (int c = lane(); c < chunk_.outer; c += kWarp) {
      const T from_state = values[c] + (chunk_.role == Role::kKeyGrad ? chunk_.z[c] : 0);
      values[c] = chunk_.gather(row_, c, from_state);
    }
  }

  // Applies the normaliser. The token's own write joins last, if it `sees_itself`, since the
  // decay's gradient leaves it out.
  LINATTN_DEVICE void finish(bool sees_itself) const {
    const Role role = chunk_.role;
    T diagonal = sees_itself ? chunk_.scores(row_, row_) : 0;
    if (role == Role::kOutput || role == Role::kQueryGrad) diagonal = weigh(diagonal);
    if (problem_.grad.log_decay && has_features(chunk_.operands.target)) add_decay_terms();
    for (int c = lane(); sees_itself && c < chunk_.outer; c += kWarp)
      values[c] += diagonal * chunk_.contents(row_, c);
  }

  // A gradient goes back through phi first.
  LINATTN_DEVICE void store() const {
    const Input target = chunk_.operands.target;
    const T* features = chunk_.targets[row_];
    const FeatureMap map = has_features(target) ? problem_.feature_map : FeatureMap::kIdentity;
    const T along = map == FeatureMap::kL2Norm ? warp_dot(features, values, chunk_.outer) : 0;
    const bool ignored = is_masked(target) && chunk_.tokens[row_].ignored;
    auto* to = in<std::byte>(results_of(problem_, chunk_.role));
    for (int c = lane(); c < chunk_.outer; c += kWarp) {
      const T x = map == FeatureMap::kIdentity
                      ? values[c]
                      : input_grad(map, features[c], values[c], chunk_.l2_factors[row_], along);
      store_element<T>(problem_.dtype, to, c, ignored ? 0 : x);
    }
  }

  // This token's row of a tensor.
  template <class Element = T>
  LINATTN_DEVICE Element* in(const Rows& rows) const {
    return chunk_.template row_of<Element>(rows, tokens_, row_);
  }

  T* const values;

 private:
  // z as the token finds it, before its own write.
  LINATTN_DEVICE T z_before(int k) const {
    return chunk_.gather(row_, k, chunk_.z[k], [](int) { return T(1); });
  }

  // Turns the numerator into the output, or u = S d(out) into the gradient of phi(q); see
  // normalizer.h. It returns the factor of the token's own content in the new result.
  LINATTN_DEVICE T weigh(T diagonal) const {
    auto token = TokenWeights<T>::unnormalized(problem_);
    if (problem_.normalize && chunk_.role == Role::kOutput) {
      const bool scored = chunk_.writes && lane() < kGeneralChunk;
      const T in_chunk = sum_lanes(scored ? chunk_.scores(row_, lane()) : 0);
      const T in_state = warp_dot(chunk_.readers[row_], chunk_.z, chunk_.inner);
      token.weight = output_weight<T>(problem_, in_state + in_chunk);
    } else if (problem_.normalize) {
      token = find_weights(diagonal);
      if (lane() == 0) *in<TokenWeights<T>>(problem_.grad.weights) = token;
    }
    for (int c = lane(); c < chunk_.outer; c += kWarp) {
      values[c] *= token.weight;
      if (token.denominator_grad != 0) values[c] += token.denominator_grad * z_before(c);
    }
    return token.diagonal_grad(diagonal);
  }

  LINATTN_DEVICE TokenWeights<T> find_weights(T diagonal) const {
    const T* query = chunk_.targets[row_];
    const int width = chunk_.outer;
    T query_dot_z = 0;
    for (int k = lane(); k < width; k += kWarp) query_dot_z += query[k] * z_before(k);
    TokenDots<T> dots{sum_lanes(query_dot_z), warp_dot(query, values, width),
                      warp_dot(chunk_.readers[row_], chunk_.centre, chunk_.inner)};
    dots.add_own_write(chunk_.writes ? warp_dot(query, chunk_.contents[row_], width) : 0, diagonal);
    return TokenWeights<T>::normalized(problem_, dots);
  }

  LINATTN_DEVICE void add_decay_terms() const {
    const Plan& plan = chunk_.work.plan;
    const T* features = chunk_.targets[row_];
    T* terms = in(problem_.grad.log_decay);
    if (problem_.log_decay.width == 1) {
      const T term = warp_dot(features, values, chunk_.outer);
      if (lane() == 0) add_decay_term(plan, chunk_.route.sweep, term, *terms);
      return;
    }
    for (int k = lane(); k < chunk_.outer; k += kWarp) {
      add_decay_term(plan, chunk_.route.sweep, features[k] * values[k], terms[k]);
    }
  }

  const GeneralChunk<T>& chunk_;
  const Problem& problem_;
  const GeneralTokens& tokens_;
  const int row_;
};

}  // namespace linattn::cuda::attention
