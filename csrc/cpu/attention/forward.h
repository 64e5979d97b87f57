// The forward pass.
#pragma once

#include "cpu/attention/sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// out_i = weight_i (phi(q_i)^T S + sum_{j <= i} (phi(q_i) . phi(k_j)) v_j)
template <class T>
class Output : public KeySweep<T> {
 public:
  Output(const Problem& problem, const Plan& plan)
      : KeySweep<T>(problem, plan), queries_(problem.key_dim), out_(problem.value_dim) {}

 protected:
  using Base = KeySweep<T>;
  using Base::own_pairs_;
  using Base::problem_, Base::ahead_, Base::multiplier_, Base::keys_, Base::values_;

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    multiplier_->use_rows({0, chunk.size()});
    Base::load_writers(chunk, next);
  }

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    multiplier_->use_rows({0, chunk.size()});
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.out, problem_.value_dim, ahead_);
    multiplier_->score(keys_, queries_, sees, scores_);
    if (own_pairs_) own_pairs_->hide_in(scores_);
    weigh(chunk);
    multiplier_->read_then_write(keys_, values_, nullptr, scores_, sees, weights_, out_);
    if (own_pairs_) {
      own_pairs_->load_chunk(chunk, next, ahead_);
      own_pairs_->add_to_outputs(queries_, keys_, out_);
    }
    this->rule_->finish_outputs(chunk, out_);
    chunk.store_values(out_, Side::kQuery, problem_.out);
  }

 private:
  void weigh(const Chunk<T>& chunk) {
    if (!problem_.normalize) {
      for (T& weight : weights_) weight = T(problem_.scale);
      return;
    }
    multiplier_->read_z(scores_, weights_);
    chunk.weigh_outputs(weights_);
  }

  Features<T> queries_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> out_;
  T weights_[kChunk] = {};
};

// The forward pass again, without its queries, for a rule whose writes depend on the state.
template <class T>
class Residuals : public KeySweep<T> {
 public:
  using KeySweep<T>::KeySweep;

 protected:
  static constexpr bool kTakesSpans = false;

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees /*sees*/) {
    this->rule_->save_writes(chunk, next);
    this->write_state(chunk, next);
  }
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
