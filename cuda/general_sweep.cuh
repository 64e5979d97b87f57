// One role of roles.cuh for one job, for any dtype, size and gates. It rounds no operand, so it is
// also the check on the tensor cores.
#pragma once

#include "cuda/general_delta.cuh"
#include "cuda/state.cuh"

namespace linattn::cuda {

template <class T>
class GeneralSweep : public GeneralDelta<T> {
  using Base = GeneralDelta<T>;

 public:
  using Base::Base;

  LINATTN_DEVICE void run() {
    const bool transposed = transposes_state(role_);
    const State<T> state{state_.data, transposed ? 1 : state_.stride,
                         transposed ? state_.stride : 1, z_};
    for (int i = thread_index(); i < Base::state_elements(problem_); i += thread_count())
      state_.data[i] = 0;
    __syncthreads();
    state.start(work_, route_);
#pragma unroll 1
    for (int leg = 0; leg < 2; ++leg) {
      reads_ = leg == 1;
      writes_ = leg == 0 || problem_.causal;
      for_each_span(
          problem_, work_.plan, route_, reads_ && passes_marks(problem_, route_, role_),
          [&](Range tokens) { sweep(reads_ ? tokens : route_.written); },
          [&](std::int64_t entry) { state.mark(work_, route_, entry); });
    }
    if (State<T>::is_wanted(problem_, route_, role_)) state.finish(work_, route_);
    __syncthreads();
  }

 private:
  using Base::dot, Base::gather, Base::load_rows, Base::row_of;
  using Base::scores_, Base::readers_, Base::keys_, Base::values_, Base::features_, Base::result_;
  using Base::state_, Base::z_, Base::tokens_, Base::factors_, Base::inner_, Base::outer_;
  using Base::work_, Base::problem_, Base::route_, Base::role_, Base::cast_, Base::reads_,
      Base::writes_;
  using typename Base::Tokens;

  LINATTN_DEVICE bool follows_delta_rule(Role role) const { return problem_.beta && role_ == role; }

  LINATTN_DEVICE void sweep(Range tokens) {
    const bool first_writes = !follows_delta_rule(Role::kKeyGrad);
    for (auto chunk = Tokens::first_of(tokens, route_.sweep); chunk.size() > 0;
         chunk = chunk.next()) {
      if (problem_.gated()) this->load_decay(chunk);
      if (!first_writes) this->read_erasures(chunk);
      load(chunk);
      if (follows_delta_rule(Role::kOutput)) this->correct_values(chunk);
      if (reads_ && work_.pass != Pass::kResiduals) {
        this->read(first_writes);
        for (int row = warp(); row < chunk.size(); row += warp_count()) finish_row(chunk, row);
        __syncthreads();
      }
      if (writes_) this->write(problem_.gated() && first_writes);
      if (follows_delta_rule(Role::kValueGrad)) this->correct_grads(chunk);
    }
  }

  LINATTN_DEVICE void load(const Tokens& chunk) {
    this->load_tokens(chunk);
    if (writes_) {
      load_rows(chunk, cast_.key, keys_);
      load_rows(chunk, cast_.value, values_);
    }
    if (reads_) {
      load_rows(chunk, follows_delta_rule(Role::kOutput) ? Input::kKey : cast_.reader, readers_);
      if (has_features(cast_.like_result)) load_rows(chunk, cast_.like_result, features_, factors_);
    }
    __syncthreads();
  }

  // Each lane keeps to its own columns of the row. The token's own write joins last, since the
  // decay's gradient leaves it out.
  LINATTN_DEVICE void finish_row(const Tokens& chunk, int row) {
    T* result = result_[row];
    for (int c = lane(); c < outer_; c += kWarp) {
      result[c] = follows_delta_rule(Role::kKeyGrad)
                      ? result[c] + gather(row, c, 0)
                      : gather(row, c, result[c] + (role_ == Role::kKeyGrad ? z_[c] : 0));
    }
    const bool sees_itself = writes_ && role_ != Role::kErasureGrad;
    T own = sees_itself ? scores_(row, row) : 0;
    if (role_ == Role::kOutput || role_ == Role::kQueryGrad) own = weigh(chunk, row, own);
    if (problem_.grad.log_decay && has_features(cast_.like_result)) leave_terms(chunk, row);
    for (int c = lane(); sees_itself && c < outer_; c += kWarp) result[c] += own * values_(row, c);

    if (follows_delta_rule(Role::kKeyGrad) || role_ == Role::kErasureGrad) {
      T* partial = row_of(problem_.grad.partial_key, chunk, row);
      for (int c = lane(); c < outer_; c += kWarp) {
        if (role_ == Role::kKeyGrad)
          partial[c] = result[c];
        else
          result[c] += partial[c];
      }
    }
    if (!problem_.beta || route_.sweep == Sweep::kForward) store_row(chunk, row);
  }

  LINATTN_DEVICE void store_row(const Tokens& chunk, int row) {
    const T* result = result_[row];
    const T* features = features_[row];
    const FeatureMap map =
        has_features(cast_.like_result) ? problem_.feature_map : FeatureMap::kIdentity;
    const T along = map == FeatureMap::kL2Norm ? dot(features, result, outer_) : 0;
    const bool ignored = is_masked(cast_.like_result) && tokens_[row].ignored;
    auto* to = this->template row_of<std::byte>(results_of(problem_, role_), chunk, row);
    for (int c = lane(); c < outer_; c += kWarp) {
      const T x = map == FeatureMap::kIdentity
                      ? result[c]
                      : input_grad(map, features[c], result[c], factors_[row], along);
      store_element<T>(problem_.dtype, to, c, ignored ? 0 : x);
    }
  }

  // Turns the numerator into the output, or u = S d(out) into the gradient of phi(q). Both still
  // lack `own` times the token's value; it returns that factor for the new result.
  LINATTN_DEVICE T weigh(const Tokens& chunk, int row, T own) {
    T* result = result_[row];
    const T* query = features_[row];
    const auto z_before = [&](int k) { return gather(row, k, z_[k], [](int) { return T(1); }); };
    TokenWeights<T> token{T(problem_.scale), 0};
    if (problem_.normalize && role_ == Role::kOutput) {
      const T in_chunk = sum_lanes(writes_ && lane() < Base::kChunk ? scores_(row, lane()) : 0);
      token.weight = problem_.template output_weight<T>(dot(readers_[row], z_, inner_) + in_chunk);
    } else if (problem_.normalize) {
      T query_dot_z = 0;
      for (int k = lane(); k < outer_; k += kWarp) query_dot_z += query[k] * z_before(k);
      const T query_dot_key = writes_ ? dot(query, values_[row], outer_) : 0;
      token = problem_.token_weights(sum_lanes(query_dot_z) + query_dot_key,
                                     dot(query, result, outer_) + own * query_dot_key,
                                     dot(readers_[row], this->centre(), inner_));
      if (lane() == 0)
        *this->template row_of<TokenWeights<T>>(problem_.grad.weights, chunk, row) = token;
    }
    for (int c = lane(); c < outer_; c += kWarp) {
      result[c] *= token.weight;
      if (token.denominator_grad != 0) result[c] += token.denominator_grad * z_before(c);
    }
    return own * token.weight + token.denominator_grad;
  }

  LINATTN_DEVICE void leave_terms(const Tokens& chunk, int row) {
    T* terms = row_of(problem_.grad.log_decay, chunk, row);
    if (problem_.log_decay.width == 1) {
      const T term = dot(features_[row], result_[row], outer_);
      if (lane() == 0) leave_term(problem_, route_.sweep, term, *terms);
      return;
    }
    for (int k = lane(); k < outer_; k += kWarp) {
      leave_term(problem_, route_.sweep, features_(row, k) * result_(row, k), terms[k]);
    }
  }
};

}  // namespace linattn::cuda
