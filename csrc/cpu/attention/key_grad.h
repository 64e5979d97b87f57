// The backward pass's reverse sweep. Below, q and k stand for the features and v for the values as
// they were written.
#pragma once

#include "cpu/attention/sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// With dS_j and dz_j summed over the queries from j on:
// dv_j = dS_j^T k_j and dk_j = dS_j v_j + dz_j.
template <class T>
class KeyGrad : public QuerySweep<T> {
 public:
  KeyGrad(const Problem& problem, const Plan& plan)
      : QuerySweep<T>(problem, plan),
        keys_(problem.key_dim),
        values_(problem.value_dim),
        value_columns_(problem.value_dim),
        key_grad_columns_(problem.key_dim),
        key_grads_(problem.key_dim),
        value_grads_(problem.value_dim) {}

 protected:
  using Base = QuerySweep<T>;
  using Base::decay_, Base::rule_, Base::queries_, Base::out_grads_, Base::denominator_grads_;
  using Base::own_pairs_;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_, Base::multiplier_;

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    const WriteGrads<T> grads = write_grads();
    load_keys(chunk, next);
    load_values(chunk, next);
    read_key_grads(sees);
    read_value_grads_and_write(sees);
    rule_->erase(chunk, grads);
    rule_->differentiate_values(chunk, grads);
    rule_->differentiate_keys(chunk, grads);
    store_value_grads(chunk, next);
    if (decay_) {
      decay_->add_terms(chunk, keys_, key_grads_);
      add_rows<T>(key_grads_, diagonal_, queries_, key_grads_.columns);
    }
    if (own_pairs_) own_pairs_->add_to_key_grads(queries_, key_grads_);
    rule_->store_key_grads(chunk, grads);
  }

  void store_value_grads(const Chunk<T>& chunk, const Chunk<T>& next) {
    if (own_pairs_) {
      own_pairs_->load_chunk(chunk, next, ahead_);
      own_pairs_->add_to_value_grads(chunk, queries_, keys_, out_grads_, value_grads_);
    }
    chunk.store_values(value_grads_, Side::kKey, problem_.grad.value);
  }

  void write_state(const Chunk<T>& chunk, const Chunk<T>& next) {
    if (!erases(problem_)) return multiplier_->write(queries_, out_grads_, denominator_grads_);
    load_keys(chunk, next);
    read_value_grads_and_write(Sees::kLater);
    rule_->erase(chunk, write_grads());
  }

  WriteGrads<T> write_grads() {
    return {keys_,        value_columns_, out_grads_,  key_grads_,
            value_grads_, decay_.get(),   *multiplier_};
  }

  void load_keys(const Chunk<T>& chunk, const Chunk<T>& next) {
    chunk.load_features(problem_.key, Side::kKey, keys_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    rule_->prepare_grads(chunk, keys_, &queries_, *multiplier_);
  }

  void load_values(const Chunk<T>& chunk, const Chunk<T>& next) {
    rule_->load_written_values(chunk, next, centre_.get(), values_);
    next.prefetch(problem_.grad.key, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.value, problem_.value_dim, ahead_);
    value_columns_.transpose_from(values_);
  }

  void read_value_grads_and_write(Sees sees) {
    multiplier_->score(queries_, keys_, sees, scores_);
    if (own_pairs_) own_pairs_->hide_in(scores_);
    multiplier_->read_then_write(queries_, out_grads_, denominator_grads_, scores_, sees, nullptr,
                                 value_grads_);
  }

  // With decay, dk_j still lacks diagonal_j q_j after this: the decay's gradient leaves that out.
  void read_key_grads(Sees sees) {
    if (sees != Sees::kNone) score(out_grads_, value_columns_, sees, scores_, denominator_grads_);
    read_keys(value_columns_, state_.kv, state_.z[0], scores_, queries_,
              decay_ ? Sees::kNone : sees, key_grad_columns_, ahead_);
    key_grads_.transpose_from(key_grad_columns_);
    if (!decay_) return;
    if (own_pairs_) own_pairs_->hide_in(scores_);
    decay_->gather(&scores_, queries_, key_grads_);
    for (int j = 0; j < kChunk; ++j) diagonal_[j] = scores_(j, j);
  }

  Features<T> keys_;
  TokenRows<T> values_;
  TokenColumns<T> value_columns_;
  TokenColumns<T> key_grad_columns_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> key_grads_;
  TokenRows<T> value_grads_;
  T diagonal_[kChunk] = {};  // the gradient of q_j . k_j
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
