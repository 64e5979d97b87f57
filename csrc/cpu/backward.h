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
        transposed_kv_(padded(problem.value_dim), problem.key_dim),
        result_(problem.key_dim),
        z_(problem.key_dim) {}

 protected:
  using Base = KeySweep<T>;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_, Base::keys_, Base::values_;

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    chunk.load_values(problem_.grad.out, Side::kQuery, grads_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.out, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.query, problem_.key_dim, ahead_);
    grad_columns_.transpose_from(grads_);
    if (sees != Sees::kNone) score(values_, grad_columns_, sees, scores_, ahead_);
    read_then_write<T>(grad_columns_, values_, keys_, scores_, sees, nullptr, transposed_kv_,
                       result_, ahead_);
    weigh(chunk);
    chunk.store_feature_grads(queries_, result_, Side::kQuery, problem_.grad.query);
  }

  void start() { transposed_kv_.transpose_from(state_.kv); }

 private:
  // Turns each u_i into dq_i, saves the token's weights, and adds the chunk's keys to z.
  void weigh(const Chunk<T>& chunk) {
    const int width = result_.columns;
    TokenWeights<T> tokens[kChunk];
    for (TokenWeights<T>& token : tokens) token = {T(problem_.scale), 0};
    if (problem_.normalize) {
      for (int c = 0; c < width; c += kLanes<T>) {
        const Vec<T> before = load(state_.z[0] + c);
        Vec<T> sum{};  // a non-causal pass has no keys to add
        LINATTN_UNROLL
        for (int i = 0; i < kChunk; ++i) {
          if (problem_.causal) sum += load(keys_[i] + c);
          store(z_[i] + c, before + sum);
        }
        store(state_.z[0] + c, before + sum);
      }
      T query_dot_z[kChunk];
      T query_dot_u[kChunk];
      T grad_dot_centre[kChunk];
      dot_rows<T>(queries_, z_, width, query_dot_z);
      dot_rows<T>(queries_, result_, width, query_dot_u);
      dot_rows<T>(grads_, {centre_, 0}, grads_.columns, grad_dot_centre);
      for (int i = 0; i < kChunk; ++i) {
        tokens[i] = problem_.token_weights(query_dot_z[i], query_dot_u[i], grad_dot_centre[i]);
      }
      std::memcpy(chunk.template row_of<std::byte>(problem_.grad.weights, 0), tokens,
                  chunk.size() * sizeof tokens[0]);
    }
    for (int i = 0; i < kChunk; ++i) {
      const auto [weight, denominator_grad] = tokens[i];
      T* u = result_[i];
      const T* z = z_[i];
      for (int c = 0; c < width; c += kLanes<T>) {
        store(u + c, load(u + c) * weight + load(z + c) * denominator_grad);
      }
    }
  }

  Features<T> queries_;
  TokenRows<T> grads_;
  TokenColumns<T> grad_columns_;
  TokenRows<T> scores_{kChunk};
  Matrix<T> transposed_kv_;  // S^T, which makes this the forward pass with k and v exchanged
  TokenRows<T> result_;
  TokenRows<T> z_;  // as each token sees it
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

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.key, Side::kKey, keys_);
    chunk.load_values(problem_.value, Side::kKey, values_, centre_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    next.prefetch(problem_.value, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.key, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.value, problem_.value_dim, ahead_);

    value_columns_.transpose_from(values_);
    if (sees != Sees::kNone) {
      score(grads_, value_columns_, sees, scores_, ahead_, this->denominator_grads_);
    }
    read_keys(value_columns_, state_.kv, state_.z[0], scores_, queries_, sees, key_columns_,
              ahead_);
    key_grads_.transpose_from(key_columns_);
    chunk.store_feature_grads(keys_, key_grads_, Side::kKey, problem_.grad.key);

    TokenRows<T>& value_grads = values_;
    key_columns_.transpose_from(keys_);
    if (sees != Sees::kNone) score(queries_, key_columns_, sees, scores_, ahead_);
    read_then_write<T>(key_columns_, queries_, grads_, scores_, sees, nullptr, state_.kv,
                       value_grads, ahead_);
    if (sees != Sees::kNone) state_.add_to_z(queries_, this->denominator_grads_);
    chunk.store_values(value_grads, Side::kKey, problem_.grad.value);
  }

  void finish(const Task& task) {
    if (!problem_.grad.initial.kv) return;
    if (centre_ != nullptr) state_.centre_gradient(centre_, -1);
    state_.store_to(problem_.grad.initial, task.sequence, task.head);
  }

 private:
  Features<T> keys_;
  TokenRows<T> values_;
  TokenColumns<T> key_columns_;
  TokenColumns<T> value_columns_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> key_grads_;
};

}  // namespace linattn::cpu::LINATTN_ISA
