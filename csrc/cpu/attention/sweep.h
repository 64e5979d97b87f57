// What the passes over a segment share: the state that they carry, and what each direction writes
// into it. route_runner.h drives them.
#pragma once

#include <memory>

#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cpu/attention/centre.h"
#include "cpu/attention/own_pairs.h"
#include "cpu/attention/rules/additive.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T, Sweep kDirection>
class SweepBase {
 protected:
  static constexpr Sweep kSweep = kDirection;
  // Whether the pass can serve dq or dk, and so stop between spans (attention/spans.h).
  static constexpr bool kTakesSpans = true;

  SweepBase(const Problem& problem, const Plan& plan)
      : problem_(problem), plan_(plan), state_(problem), centre_(problem) {
    if (decays(problem)) decay_ = std::make_unique<Decay<T, kSweep>>(problem, plan);
    if (problem.state_space.own) own_pairs_ = std::make_unique<OwnPairs<T>>(problem);
    rule_ = make_chunk_rule<T>(problem, plan, ahead_);
  }

  // A pass that works on a copy of state_ takes that copy here, and puts it back.
  void take_state() {}
  void return_state() {}
  // Before a route's first chunk, and after its last.
  void open(const Route& /*route*/) {}
  void close() {}

  void load_decay(const Chunk<T>& chunk, const Chunk<T>& next) {
    if (!decay_) return;
    decay_->load_chunk(chunk, next, ahead_,
                       [&](auto& gates) { rule_->to_log_decays(chunk, gates); });
  }

  const Problem& problem_;
  const Plan& plan_;
  State<T> state_;
  Lookahead ahead_;
  Centre<T> centre_;
  std::unique_ptr<Decay<T, kSweep>> decay_;
  std::unique_ptr<ChunkRule<T>> rule_;
  std::unique_ptr<OwnPairs<T>> own_pairs_;     // null unless the call has own weights
  std::unique_ptr<Multiplier<T>> multiplier_;  // which the RouteRunner makes
};

// Forward in time: S += phi(k) v^T and z += phi(k).
template <class T>
class KeySweep : public SweepBase<T, Sweep::kForward> {
  using Base = SweepBase<T, Sweep::kForward>;

 public:
  KeySweep(const Problem& problem, const Plan& plan)
      : Base(problem, plan), keys_(problem.key_dim), values_(problem.value_dim) {}

 protected:
  using Base::multiplier_;
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_, Base::decay_, Base::rule_;

  Writes<T> writes() { return {keys_, values_, decay_.get(), *multiplier_}; }

  void load_keys(const Chunk<T>& chunk, const Chunk<T>& next) {
    chunk.load_features(problem_.key, Side::kKey, keys_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    this->load_decay(chunk, next);
  }

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    load_keys(chunk, next);
    chunk.load_values(problem_.value, Side::kKey, values_, centre_.get());
    next.prefetch(problem_.value, problem_.value_dim, ahead_);
    rule_->prepare_writes(chunk, next, writes());
  }

  void write_state(const Chunk<T>& /*chunk*/, const Chunk<T>& /*next*/) {
    multiplier_->write(keys_, values_, nullptr);
  }

  Features<T> keys_;
  TokenRows<T> values_;
};

// In reverse, with each token's weights: dS += phi(q) (weight d(out))^T and
// dz += phi(q) denominator_grad.
template <class T>
class QuerySweep : public SweepBase<T, Sweep::kReverse> {
  using Base = SweepBase<T, Sweep::kReverse>;

 public:
  QuerySweep(const Problem& problem, const Plan& plan)
      : Base(problem, plan), queries_(problem.key_dim), out_grads_(problem.value_dim) {}

 protected:
  using Base::multiplier_;
  using Base::problem_, Base::ahead_, Base::decay_, Base::rule_;

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    T weights[kChunk];
    for (int i = 0; i < kChunk; ++i) {
      auto token = TokenWeights<T>::unnormalized(problem_);
      if (problem_.normalize && i < chunk.size()) {
        token = *chunk.template row_of<TokenWeights<T>>(problem_.grad.weights, i);
      }
      weights[i] = token.weight;
      denominator_grads_[i] = token.denominator_grad;
    }
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    chunk.load_values(problem_.grad.out, Side::kQuery, out_grads_, nullptr, weights);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.out, problem_.value_dim, ahead_);
    rule_->prepare_out_grads(chunk, next, out_grads_);
    this->load_decay(chunk, next);
  }

  Features<T> queries_;
  TokenRows<T> out_grads_;  // weight d(out)
  T denominator_grads_[kChunk] = {};
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
