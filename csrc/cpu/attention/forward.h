// The forward pass.
#pragma once

#include "cpu/attention/sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// out_i = weight_i (phi(q_i)^T S + sum_{j <= i} (phi(q_i) . phi(k_j)) v_j)
template <class T>
class Output : public KeySweep<T> {
 public:
  Output(const Problem& problem, const Plan& plan)
      : KeySweep<T>(problem, plan),
        queries_(problem.key_dim),
        query_columns_(problem.key_dim),
        out_(problem.value_dim) {}

 protected:
  using Base = KeySweep<T>;
  using Base::problem_, Base::state_, Base::ahead_, Base::keys_, Base::values_;

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.out, problem_.value_dim, ahead_);
    this->score_features(keys_, queries_, sees, query_columns_, scores_);
    weigh(chunk);
    this->read_and_write(query_columns_, keys_, values_, nullptr, scores_, sees, weights_, out_);
    this->rule_->finish_outputs(chunk, out_);
    chunk.store_values(out_, Side::kQuery, problem_.out);
  }

 private:
  // The denominator is phi(q_i) . z plus the scores of the chunk, for a vector of tokens at once.
  void weigh(const Chunk<T>& chunk) {
    if (!problem_.normalize) {
      for (T& weight : weights_) weight = T(problem_.scale);
      return;
    }
    constexpr int kChains = 4;
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      Vec<T> sums[kChains] = {};
      LINATTN_UNROLL
      for (int j = 0; j < kChunk; ++j) sums[j % kChains] += load(scores_[j] + i);
      for (int k = 0; k < query_columns_.rows; k += kChains) {
        LINATTN_UNROLL
        for (int c = 0; c < kChains; ++c) {
          sums[c] += load(query_columns_[k + c] + i) * state_.z(0, k + c);
        }
      }
      store(weights_ + i, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    chunk.weigh_outputs(weights_);
  }

  Features<T> queries_;
  TokenColumns<T> query_columns_;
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
