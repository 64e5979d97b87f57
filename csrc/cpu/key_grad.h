// The backward pass's reverse sweep. Below, q and k stand for the features and v for the values as
// they were written.
#pragma once

#include "cpu/sweep.h"

namespace linattn::cpu::LINATTN_ISA {

// With dS_j and dz_j summed over the queries from j on:
// dv_j = dS_j^T k_j and dk_j = dS_j v_j + dz_j.
template <class T>
class KeyGrad : public QuerySweep<T> {
 public:
  KeyGrad(const Problem& problem, const Plan& plan)
      : QuerySweep<T>(problem, plan),
        keys_(problem.key_dim),
        values_(problem.value_dim),
        key_columns_(problem.key_dim),
        value_columns_(problem.value_dim),
        key_grads_(problem.key_dim),
        value_grads_(values_) {}

 protected:
  using Base = QuerySweep<T>;
  using Base::decay_, Base::delta_, Base::queries_, Base::grads_, Base::denominator_grads_;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_;
  static constexpr bool kLeavesTerms = true;

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    const Gradients& grad = problem_.grad;
    chunk.load_features(problem_.key, Side::kKey, keys_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    this->load_written_values(chunk, next, values_);
    next.prefetch(grad.key, problem_.key_dim, ahead_);
    next.prefetch(grad.value, problem_.value_dim, ahead_);

    value_columns_.transpose_from(values_);
    if (sees != Sees::kNone) score(grads_, value_columns_, sees, scores_, denominator_grads_);
    read_keys(value_columns_, state_.kv, state_.z[0], scores_, queries_,
              decay_ ? Sees::kNone : sees, key_columns_, ahead_);
    key_grads_.transpose_from(key_columns_);
    T own[kChunk];  // each token's own query joins last, since the decay's gradient leaves it out
    if (decay_) {
      decay_->gather(&scores_, queries_, true, key_grads_);
      for (int i = 0; i < kChunk; ++i) own[i] = scores_(i, i);
    }

    this->score_features(queries_, keys_, sees, key_columns_, scores_);
    this->read_and_write(key_columns_, queries_, grads_, denominator_grads_, scores_, sees, nullptr,
                         value_grads_);
    if (delta_) follow_delta_rule(chunk);
    chunk.store_values(value_grads_, Side::kKey, grad.value);

    if (decay_) {
      decay_->leave_terms(chunk, keys_, key_grads_);
      add_rows<T>(key_grads_, own, queries_, key_grads_.columns);
    }
    if (delta_) return chunk.exact().store_values(key_grads_, Side::kKey, grad.partial_key);
    chunk.store_feature_grads(keys_, key_grads_, Side::kKey, grad.key);
  }

  void finish(const Task& task) {
    if (!problem_.grad.initial.kv) return;
    if (centre_ != nullptr) state_.centre_gradient(centre_, -1);
    state_.store_to(problem_.grad.initial, task.sequence, task.head);
  }

 private:
  // Turns du into dv and dbeta, and adds the writes of (k, -dv) to dk and to the state.
  void follow_delta_rule(const Chunk<T>& chunk) {
    const Gradients& grad = problem_.grad;
    delta_->correct_grads(*decay_, keys_, value_grads_);
    const TokenRows<T>& erased = delta_->rows;
    TokenRows<T>& residuals = grads_;
    chunk.exact().load_values(grad.residuals, Side::kKey, residuals);
    T beta_grads[kChunk];
    dot_rows<T>(value_grads_, residuals, residuals.columns, beta_grads);
    std::memcpy(chunk.template row_of<T>(grad.beta, 0), beta_grads, chunk.size() * sizeof(T));
    for (int i = 0; i < kChunk; ++i) {
      for (int c = 0; c < erased.columns; c += kLanes<T>)
        store(value_grads_[i] + c, -load(erased[i] + c));
    }
    if (grad.exact_value.data != grad.value.data) {
      chunk.exact().store_values(value_grads_, Side::kKey, grad.exact_value);
    }
    score(erased, value_columns_, Sees::kLater, scores_);
    decay_->gather(&scores_, keys_, false, key_grads_);
    write(decay_->carry(keys_), erased, state_.kv, ahead_);
  }

  Features<T> keys_;
  TokenRows<T> values_;
  TokenColumns<T> key_columns_;
  TokenColumns<T> value_columns_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> key_grads_;
  TokenRows<T>& value_grads_;  // takes the values' place once they are transposed
};

}  // namespace linattn::cpu::LINATTN_ISA
