// The two sweeps over a segment: how each starts, and what it writes into its state.
#pragma once

#include <memory>

#include "cpu/delta.h"
#include "cpu/scans.h"
#include "cpu/state.h"

namespace linattn::cpu::LINATTN_ISA {

template <class T, Sweep kDirection>
class SweepBase {
 protected:
  static constexpr Sweep kSweep = kDirection;
  static constexpr bool kLeavesTerms = false;  // for the gradient of log_decay

  SweepBase(const Problem& problem, const Plan& plan)
      : problem_(problem), plan_(plan), state_(problem), centre_row_(1, problem.value_dim) {
    if (problem.gated()) decay_ = std::make_unique<Decay<T, kSweep>>(problem);
    if (problem.beta) delta_ = std::make_unique<Delta<T, kSweep>>(problem);
  }

  void start() {}
  void update_state() {}  // for a pass that works on a copy of it
  void finish(const Task& /*task*/) {}

  // Takes up a task; only the backward pass has a centre.
  void load_centre(const Task& task) {
    if (!problem_.backward || !problem_.centre) return;
    centre_ = centre_row_[0];
    std::memcpy(centre_, problem_.centre.at(task.sequence, task.head),
                problem_.value_dim * sizeof(T));
  }

  void load_gates(const Chunk<T>& chunk, const Chunk<T>& next) {
    if (decay_) decay_->take_up(chunk, next, ahead_);
    if (delta_) delta_->take_up(chunk);
  }

  // The values as a gradient pass sees them written: centred, or the delta rule's u.
  void load_written_values(const Chunk<T>& chunk, const Chunk<T>& next, TokenRows<T>& to) {
    if (delta_) {
      chunk.exact().load_values(problem_.grad.residuals, Side::kKey, to, nullptr, delta_->betas);
      next.exact().prefetch(problem_.grad.residuals, problem_.value_dim, ahead_);
    } else {
      chunk.load_values(problem_.value, Side::kKey, to, centre_);
      next.prefetch(problem_.value, problem_.value_dim, ahead_);
    }
  }

  // Scores rows of key channels, and transposes the readers for read_and_write().
  void score_features(const TokenRows<T>& writers, const TokenRows<T>& readers, Sees sees,
                      TokenColumns<T>& columns, Matrix<T>& scores) {
    if (decay_) return decay_->score(writers, readers, columns, scores);
    columns.transpose_from(readers);
    if (sees != Sees::kNone) score(writers, columns, sees, scores);
  }

  // read_then_write() on this state, with z and the decay.
  void read_and_write(const TokenColumns<T>& readers, const TokenRows<T>& keys,
                      const TokenRows<T>& values, const T* z_weights, const Matrix<T>& scores,
                      Sees sees, const T* weights, TokenRows<T>& out) {
    if (decay_) {
      const TokenRows<T>& carried = decay_->carry(keys);
      const Fades<T> fades = decay_->fades();
      read_then_write(readers, carried, values, scores, sees, weights, state_.kv, out, ahead_,
                      fades);
      state_.add_to_z(carried, z_weights, fades.transposed());
    } else {
      read_then_write(readers, keys, values, scores, sees, weights, state_.kv, out, ahead_);
      if (sees != Sees::kNone) state_.add_to_z(keys, z_weights);
    }
  }

  void write_only(const TokenRows<T>& keys, const TokenRows<T>& values, const T* z_weights) {
    if (decay_) {
      const TokenRows<T>& carried = decay_->carry(keys);
      write(carried, values, state_.kv, ahead_, decay_->fades());
      state_.add_to_z(carried, z_weights, decay_->fades().transposed());
    } else {
      write(keys, values, state_.kv, ahead_);
      state_.add_to_z(keys, z_weights);
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  State<T> state_;
  Lookahead ahead_;
  T* centre_ = nullptr;
  std::unique_ptr<Decay<T, kSweep>> decay_;
  std::unique_ptr<Delta<T, kSweep>> delta_;

 private:
  Matrix<T> centre_row_;
};

// Forward in time: S += phi(k) v^T and z += phi(k).
template <class T>
class KeySweep : public SweepBase<T, Sweep::kForward> {
  using Base = SweepBase<T, Sweep::kForward>;

 public:
  KeySweep(const Problem& problem, const Plan& plan)
      : Base(problem, plan), keys_(problem.key_dim), values_(problem.value_dim) {}

 protected:
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_, Base::decay_, Base::delta_;

  void centre_state() { state_.centre_values(centre_); }

  void load_keys(const Chunk<T>& chunk, const Chunk<T>& next) {
    chunk.load_features(problem_.key, Side::kKey, keys_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    this->load_gates(chunk, next);
  }

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    load_keys(chunk, next);
    chunk.load_values(problem_.value, Side::kKey, values_, centre_);
    next.prefetch(problem_.value, problem_.value_dim, ahead_);
    if (delta_) delta_->correct(*decay_, keys_, state_.kv, values_, ahead_);
  }

  void write_state() { this->write_only(keys_, values_, nullptr); }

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
      : Base(problem, plan), queries_(problem.key_dim), grads_(problem.value_dim) {}

 protected:
  using Base::problem_, Base::state_, Base::ahead_, Base::centre_;

  void centre_state() { state_.centre_gradient(centre_, 1); }

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    T weights[kChunk];
    for (int i = 0; i < kChunk; ++i) {
      TokenWeights<T> token{T(problem_.scale), 0};
      if (problem_.normalize && i < chunk.size()) {
        token = *chunk.template row_of<TokenWeights<T>>(problem_.grad.weights, i);
      }
      weights[i] = token.weight;
      denominator_grads_[i] = token.denominator_grad;
    }
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    chunk.load_values(problem_.grad.out, Side::kQuery, grads_, nullptr, weights);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.grad.out, problem_.value_dim, ahead_);
    this->load_gates(chunk, next);
  }

  void write_state() { this->write_only(queries_, grads_, denominator_grads_); }

  Features<T> queries_;
  TokenRows<T> grads_;
  T denominator_grads_[kChunk] = {};
};

// Follows a route with the steps of one pass.
template <class T, class Steps>
class Sweeper : Steps {
 public:
  using Steps::Steps;

  void run(const Route& route) {
    const Task& task = route.task;
    const Origin origin = origin_of(problem_, plan_, route);
    this->load_centre(task);
    state_.load_from(origin.state, origin.row, task.head);
    if (origin.uncentred) this->centre_state();
    for_each_chunk<T>(problem_, task, route.written, kSweep,
                      [&](const Chunk<T>& chunk, const Chunk<T>& next) {
                        ahead_.clear();
                        this->load_writers(chunk, next);
                        this->write_state();
                      });
    if (route.target >= 0) {
      if (problem_.log_decay) sum_decay<T>(problem_, plan_, route);
      return state_.store_to(plan_.sums, route.target, task.head);
    }

    this->start();
    for_each_span(
        problem_, plan_, route, Steps::kLeavesTerms && problem_.grad.log_decay,
        [&](Range tokens) { sweep(task, tokens); }, [&](std::int64_t entry) { mark(task, entry); });
    if (task.closes(kSweep)) this->finish(task);
  }

 private:
  using Steps::kSweep, Steps::problem_, Steps::plan_, Steps::state_, Steps::ahead_;

  void sweep(const Task& task, Range tokens) {
    const Sees sees = problem_.causal ? sees_of(kSweep) : Sees::kNone;
    for_each_chunk<T>(problem_, task, tokens, kSweep,
                      [&](const Chunk<T>& chunk, const Chunk<T>& next) {
                        ahead_.clear();
                        if (problem_.causal) this->load_writers(chunk, next);
                        this->advance(chunk, next, sees);
                      });
  }

  void mark(const Task& task, std::int64_t entry) {
    this->update_state();
    if (leads(problem_, kSweep)) return state_.store_to(plan_.sums, entry, task.head);
    state_.multiply_channels(plan_.sums, entry, task.head,
                             plan_.decays.template at<T>(entry, task.head));
  }
};

}  // namespace linattn::cpu::LINATTN_ISA
