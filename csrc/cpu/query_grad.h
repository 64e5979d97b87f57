// The backward pass's forward sweep. Below, q and k stand for the features and v for the values as
// they were written.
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
  using Base::decay_, Base::delta_, Base::keys_, Base::values_;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_;
  static constexpr bool kLeavesTerms = true;

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    this->load_keys(chunk, next);
    this->load_written_values(chunk, next, values_);
  }

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    chunk.load_values(problem_.grad.out, Side::kQuery, grads_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.out, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.query, problem_.key_dim, ahead_);
    if (decay_) return advance_with_gates(chunk, next);
    grad_columns_.transpose_from(grads_);
    if (sees != Sees::kNone) score(values_, grad_columns_, sees, scores_);
    read_then_write<T>(grad_columns_, values_, keys_, scores_, sees, nullptr, transposed_kv_,
                       result_, ahead_);
    if (problem_.normalize) advance_z();
    weigh(chunk, nullptr);
    chunk.store_feature_grads(queries_, result_, Side::kQuery, problem_.grad.query);
  }

  void start() { transposed_kv_.transpose_from(state_.kv); }
  void update_state() { state_.kv.transpose_from(transposed_kv_); }

 private:
  // Each token's own write joins last, since the decay's gradient leaves it out.
  void advance_with_gates(const Chunk<T>& chunk, const Chunk<T>& next) {
    read_earlier_writes();
    if (problem_.normalize) {
      for (int i = 0; i < kChunk; ++i) std::memcpy(z_[i], state_.z[0], z_.columns * sizeof(T));
      decay_->gather(nullptr, keys_, true, z_);
    }
    T own[kChunk];
    for (int i = 0; i < kChunk; ++i) own[i] = scores_(i, i);
    weigh(chunk, own);
    decay_->leave_terms(chunk, queries_, result_);
    add_rows<T>(result_, own, keys_, result_.columns);
    chunk.store_feature_grads(queries_, result_, Side::kQuery, problem_.grad.query);
    if (delta_) finish_key_grads(chunk, next);

    const TokenRows<T>& carried = decay_->carry(keys_);
    write(values_, carried, transposed_kv_, ahead_, decay_->fades().transposed());
    state_.add_to_z(carried, nullptr, decay_->fades().transposed());
  }

  // result_i = S grads_i, with S as it is just before token i writes.
  void read_earlier_writes() {
    grad_columns_.transpose_from(grads_);
    score(values_, grad_columns_, Sees::kEarlier, scores_);
    read(grad_columns_, transposed_kv_, result_, ahead_);
    decay_->gather(&scores_, keys_, true, result_);
  }

  // Under the delta rule a key also reads the state, with the gradient -dv.
  void finish_key_grads(const Chunk<T>& chunk, const Chunk<T>& next) {
    const Gradients& grad = problem_.grad;
    T factors[kChunk];
    for (T& factor : factors) factor = -1;
    chunk.exact().load_values(grad.exact_value, Side::kKey, grads_, nullptr, factors);
    next.exact().prefetch(grad.exact_value, problem_.value_dim, ahead_);
    next.exact().prefetch(grad.partial_key, problem_.key_dim, ahead_);
    read_earlier_writes();
    decay_->leave_terms(chunk, keys_, result_);
    TokenRows<T>& key_grads = queries_;
    chunk.exact().load_values(grad.partial_key, Side::kKey, key_grads);
    for (T& factor : factors) factor = 1;
    add_rows<T>(key_grads, factors, result_, result_.columns);
    chunk.store_feature_grads(keys_, key_grads, Side::kKey, grad.key);
  }

  // Notes z as each token sees it, while the chunk's keys are added.
  void advance_z() {
    for (int c = 0; c < z_.columns; c += kLanes<T>) {
      const Vec<T> before = load(state_.z[0] + c);
      Vec<T> sum{};  // a non-causal pass has no keys to add
      LINATTN_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (problem_.causal) sum += load(keys_[i] + c);
        store(z_[i] + c, before + sum);
      }
      store(state_.z[0] + c, before + sum);
    }
  }

  // Turns each u_i into dq_i, and saves the token's weights. If given, own[i] k_i is what u_i still
  // lacks, and z_i lacks k_i; own[i] k_i is then what dq_i lacks.
  void weigh(const Chunk<T>& chunk, T* own) {
    const int width = result_.columns;
    TokenWeights<T> tokens[kChunk];
    for (TokenWeights<T>& token : tokens) token = {T(problem_.scale), 0};
    if (problem_.normalize) {
      T query_dot_z[kChunk];
      T query_dot_u[kChunk];
      T grad_dot_centre[kChunk];
      dot_rows<T>(queries_, z_, width, query_dot_z);
      dot_rows<T>(queries_, result_, width, query_dot_u);
      dot_rows<T>(grads_, {centre_, 0}, grads_.columns, grad_dot_centre);
      if (own != nullptr) {
        T query_dot_key[kChunk];
        dot_rows<T>(queries_, keys_, width, query_dot_key);
        for (int i = 0; i < kChunk; ++i) {
          query_dot_z[i] += query_dot_key[i];
          query_dot_u[i] += query_dot_key[i] * own[i];
        }
      }
      for (int i = 0; i < kChunk; ++i) {
        tokens[i] = problem_.token_weights(query_dot_z[i], query_dot_u[i], grad_dot_centre[i]);
      }
      std::memcpy(chunk.template row_of<std::byte>(problem_.grad.weights, 0), tokens,
                  chunk.size() * sizeof tokens[0]);
    }
    for (int i = 0; i < kChunk; ++i) {
      const auto [weight, denominator_grad] = tokens[i];
      if (own != nullptr) own[i] = own[i] * weight + denominator_grad;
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

}  // namespace linattn::cpu::LINATTN_ISA
