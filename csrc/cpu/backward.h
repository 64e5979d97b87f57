// The two backward passes. Neither stores a state per chunk. Below, q and k stand for the features
// and v for the centred values.
#pragma once

#include "cpu/sweep.h"

namespace linattn::cpu::LINATTN_ISA {

// Rebuilds S and z. With u_i = S_i d(out)_i: dq_i = weight_i u_i + denominator_grad_i z_i.
template <class T>
class QueryGrad : public KeySweep<T> {
 public:
  QueryGrad(const Problem& problem, const Plan& plan)
      : KeySweep<T>(problem, plan),
        queries_(problem.key_dim),
        grads_(problem.value_dim),
        grad_columns_(problem.value_dim),
        result_columns_(problem.key_dim),
        result_(problem.key_dim),
        z_(2, problem.key_dim) {}

 protected:
  using Base = KeySweep<T>;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_, Base::keys_, Base::values_;

  void read(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    chunk.load_values(problem_.grad.out, Side::kQuery, grads_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.out, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.query, problem_.key_dim, ahead_);
    grad_columns_.transpose_from(grads_);
    if (sees != Sees::kNone) score(values_, grad_columns_, sees, scores_, ahead_);
    read_keys(grad_columns_, state_.kv, scores_, keys_, sees, result_columns_, ahead_);
    result_.transpose_from(result_columns_);
    weigh(chunk);
    chunk.store_feature_grads(queries_, result_, Side::kQuery, problem_.grad.query);
  }

  void finish(const Task& /*task*/) {}

 private:
  // Turns each u_i into dq_i, and saves the token's weights.
  void weigh(const Chunk<T>& chunk) {
    const int width = result_.columns;
    T* chunk_z = z_[0];  // the keys of this chunk so far; a non-causal pass has none loaded
    T* z = z_[1];
    z_.clear_row(0);
    for (int i = 0; i < chunk.size(); ++i) {
      T* u = result_[i];
      TokenWeights<T> token{T(problem_.scale), 0};
      if (problem_.normalize) {
        for (int c = 0; c < width; c += kLanes<T>) {
          if (problem_.causal) store(chunk_z + c, load(chunk_z + c) + load(keys_[i] + c));
          store(z + c, load(state_.z[0] + c) + load(chunk_z + c));
        }
        token = problem_.token_weights(dot(queries_[i], z, width), dot(queries_[i], u, width),
                                       dot(grads_[i], centre_, grads_.columns));
        *chunk.template row_of<TokenWeights<T>>(problem_.grad.weights, i) = token;
      }
      for (int c = 0; c < width; c += kLanes<T>) {
        store(u + c, load(u + c) * token.weight + load(z + c) * token.denominator_grad);
      }
    }
  }

  Features<T> queries_;
  TokenRows<T> grads_;
  TokenColumns<T> grad_columns_;
  TokenRows<T> scores_{kChunk};
  TokenColumns<T> result_columns_;
  TokenRows<T> result_;
  Matrix<T> z_;
};

// With dS_j and dz_j summed over the queries from j on: dv_j = dS_j^T k_j and dk_j = dS_j v_j +
// dz_j.
template <class T>
class KeyGrad : public QuerySweep<T> {
 public:
  KeyGrad(const Problem& problem, const Plan& plan)
      : QuerySweep<T>(problem, plan),
        keys_(problem.key_dim),
        values_(problem.value_dim),
        key_columns_(problem.key_dim),
        value_columns_(problem.value_dim),
        key_grads_(problem.key_dim) {}

 protected:
  using Base = QuerySweep<T>;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_, Base::queries_, Base::grads_;

  void read(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.key, Side::kKey, keys_);
    chunk.load_values(problem_.value, Side::kKey, values_, centre_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    next.prefetch(problem_.value, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.value, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.key, problem_.key_dim, ahead_);
    key_columns_.transpose_from(keys_);
    value_columns_.transpose_from(values_);

    TokenRows<T>& value_grads = values_;
    if (sees != Sees::kNone) score(queries_, key_columns_, sees, scores_, ahead_);
    read_values<T>(key_columns_, state_.kv, scores_, grads_, sees, nullptr, value_grads, ahead_);
    chunk.store_values(value_grads, Side::kKey, problem_.grad.value);

    TokenColumns<T>& key_grad_columns = key_columns_;
    if (sees != Sees::kNone) {
      score(grads_, value_columns_, sees, scores_, ahead_, this->denominator_grads_);
    }
    read_keys(value_columns_, state_.kv, scores_, queries_, sees, key_grad_columns, ahead_);
    key_grads_.transpose_from(key_grad_columns);
    if (problem_.normalize) add_z_grad();
    chunk.store_feature_grads(keys_, key_grads_, Side::kKey, problem_.grad.key);
  }

  void finish(const Task& task) {
    if (!problem_.grad.initial.kv) return;
    if (centre_ != nullptr) state_.centre_gradient(centre_, -1);
    state_.store_to(problem_.grad.initial, task.sequence, task.head);
  }

 private:
  void add_z_grad() {
    for (int c = 0; c < key_grads_.columns; c += kLanes<T>) {
      const Vec<T> z_grad = load(state_.z[0] + c);
      LINATTN_UNROLL
      for (int j = 0; j < kChunk; ++j) store(key_grads_[j] + c, load(key_grads_[j] + c) + z_grad);
    }
  }

  Features<T> keys_;
  TokenRows<T> values_;
  TokenColumns<T> key_columns_;
  TokenColumns<T> value_columns_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> key_grads_;
};

}  // namespace linattn::cpu::LINATTN_ISA
