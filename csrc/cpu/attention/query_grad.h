// The backward pass's forward sweep. Below, q and k stand for the features and v for the values as
// they were written.
#pragma once

#include "cpu/attention/sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Rebuilds S and z. With u_i = S_i d(out)_i: dq_i = weight_i u_i + denominator_grad_i z_i.
template <class T>
class QueryGrad : public KeySweep<T> {
 public:
  QueryGrad(const Problem& problem, const Plan& plan)
      : KeySweep<T>(problem, plan),
        queries_(problem.key_dim),
        out_grads_(problem.value_dim),
        out_grad_columns_(problem.value_dim),
        transposed_kv_(padded(problem.value_dim), problem.key_dim),
        query_grads_(problem.key_dim),
        z_(problem.key_dim) {}

 protected:
  using Base = KeySweep<T>;
  using Base::decay_, Base::rule_, Base::own_pairs_, Base::keys_, Base::values_;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_;

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    this->load_keys(chunk, next);
    rule_->load_written_values(chunk, next, centre_.get(), values_);
  }

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    load_readers(chunk, next);
    if (sees != Sees::kNone) score(values_, out_grad_columns_, sees, scores_);
    if (decay_) return advance_with_decay(chunk, next);
    read_then_write<T>(out_grad_columns_, values_, keys_, scores_, sees, nullptr, transposed_kv_,
                       query_grads_, ahead_);
    if (problem_.normalize) advance_z();
    weigh(chunk);
    chunk.store_feature_grads(queries_, query_grads_, Side::kQuery, problem_.grad.query);
  }

  void take_state() { transposed_kv_.transpose_from(state_.kv); }
  void return_state() { state_.kv.transpose_from(transposed_kv_); }

 private:
  void load_readers(const Chunk<T>& chunk, const Chunk<T>& next) {
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    chunk.load_values(problem_.grad.out, Side::kQuery, out_grads_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.out, problem_.value_dim, ahead_);
    next.prefetch(problem_.grad.query, problem_.key_dim, ahead_);
    rule_->prepare_out_grads(chunk, next, out_grads_);
    out_grad_columns_.transpose_from(out_grads_);
  }

  // u_i and z_i are read just before token i writes. Its own write joins dq_i last, since the
  // decay's gradient leaves it out.
  void advance_with_decay(const Chunk<T>& chunk, const Chunk<T>& next) {
    read(out_grad_columns_, transposed_kv_, query_grads_, ahead_);
    if (own_pairs_) own_pairs_->hide_in(scores_);
    decay_->gather(&scores_, keys_, query_grads_);
    if (problem_.normalize) {
      for (int i = 0; i < kChunk; ++i) std::memcpy(z_[i], state_.z[0], z_.columns * sizeof(T));
      decay_->gather(nullptr, keys_, z_);
    }
    weigh(chunk);
    decay_->add_terms(chunk, queries_, query_grads_);
    T diagonal_grads[kChunk];
    for (int i = 0; i < kChunk; ++i) diagonal_grads[i] = weights_[i].diagonal_grad(scores_(i, i));
    add_rows<T>(query_grads_, diagonal_grads, keys_, query_grads_.columns);
    if (own_pairs_) {
      own_pairs_->load_chunk(chunk, next, ahead_);
      own_pairs_->add_to_query_grads(out_grads_, T(problem_.scale), keys_, query_grads_);
    }
    chunk.store_feature_grads(queries_, query_grads_, Side::kQuery, problem_.grad.query);
    rule_->differentiate_queries(chunk, queries_, query_grads_);
    rule_->read_for_grads(chunk, next, queries_, this->writes(), transposed_kv_);

    const TokenRows<T>& carried = decay_->carry(keys_);
    write(values_, carried, transposed_kv_, ahead_, decay_->total().transposed());
    state_.add_to_z(carried, nullptr, decay_->total().transposed());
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

  // Turns each u_i into dq_i.
  void weigh(const Chunk<T>& chunk) {
    if (problem_.normalize) {
      find_weights(chunk);
    } else {
      for (TokenWeights<T>& token : weights_) token = TokenWeights<T>::unnormalized(problem_);
    }
    const int width = query_grads_.columns;
    for (int i = 0; i < kChunk; ++i) {
      const auto [weight, denominator_grad] = weights_[i];
      T* u = query_grads_[i];
      const T* z = z_[i];
      for (int c = 0; c < width; c += kLanes<T>) {
        store(u + c, load(u + c) * weight + load(z + c) * denominator_grad);
      }
    }
  }

  // It saves them for the reverse sweep too.
  void find_weights(const Chunk<T>& chunk) {
    T query_dot_z[kChunk];
    T query_dot_u[kChunk];
    T grad_dot_centre[kChunk];
    T query_dot_key[kChunk];
    dot_rows<T>(queries_, z_, queries_.columns, query_dot_z);
    dot_rows<T>(queries_, query_grads_, queries_.columns, query_dot_u);
    dot_rows<T>(out_grads_, {centre_.get(), 0}, out_grads_.columns, grad_dot_centre);
    const bool lacks_own_writes = decay_ != nullptr;
    if (lacks_own_writes) dot_rows<T>(queries_, keys_, queries_.columns, query_dot_key);
    for (int i = 0; i < kChunk; ++i) {
      TokenDots<T> dots{query_dot_z[i], query_dot_u[i], grad_dot_centre[i]};
      if (lacks_own_writes) dots.add_own_write(query_dot_key[i], scores_(i, i));
      weights_[i] = TokenWeights<T>::normalized(problem_, dots, chunk.blend(i));
    }
    std::memcpy(chunk.template row_of<std::byte>(problem_.grad.weights, 0), weights_,
                chunk.size() * sizeof weights_[0]);
  }

  Features<T> queries_;
  TokenRows<T> out_grads_;
  TokenColumns<T> out_grad_columns_;
  TokenRows<T> scores_{kChunk};
  Matrix<T> transposed_kv_;   // S^T, which makes this the forward pass with k and v exchanged
  TokenRows<T> query_grads_;  // u, until weigh() has run
  TokenRows<T> z_;            // as each token sees it
  TokenWeights<T> weights_[kChunk] = {};
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
