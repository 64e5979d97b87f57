// The two sweeps over a segment: how each starts, and what it writes into its state.
#pragma once

#include "cpu/chunk.h"
#include "cpu/state.h"

namespace linattn::cpu::LINATTN_ISA {

template <class T>
class SweepBase {
 protected:
  SweepBase(const Problem& problem, const Plan& plan)
      : problem_(problem), plan_(plan), state_(problem), centre_row_(1, problem.value_dim) {}

  void start() {}
  void finish(const Task& /*task*/) {}

  // Takes up a task; only the backward pass has a centre.
  void load_centre(const Task& task) {
    if (!problem_.backward || !problem_.centre) return;
    centre_ = centre_row_[0];
    std::memcpy(centre_, problem_.centre.at(task.sequence, task.head),
                problem_.value_dim * sizeof(T));
  }

  const Problem& problem_;
  const Plan& plan_;
  State<T> state_;
  Lookahead ahead_;
  T* centre_ = nullptr;

 private:
  Matrix<T> centre_row_;
};

// Forward in time: S += phi(k) v^T and z += phi(k).
template <class T>
class KeySweep : public SweepBase<T> {
 public:
  static constexpr Sweep kSweep = Sweep::kForward;

  KeySweep(const Problem& problem, const Plan& plan)
      : SweepBase<T>(problem, plan), keys_(problem.key_dim), values_(problem.value_dim) {}

 protected:
  using SweepBase<T>::problem_, SweepBase<T>::state_, SweepBase<T>::ahead_, SweepBase<T>::centre_;

  void centre_state() { state_.centre_values(centre_); }

  void load_writers(const Chunk<T>& chunk, const Chunk<T>& next) {
    chunk.load_features(problem_.key, Side::kKey, keys_);
    chunk.load_values(problem_.value, Side::kKey, values_, centre_);
    next.prefetch(problem_.key, problem_.key_dim, ahead_);
    next.prefetch(problem_.value, problem_.value_dim, ahead_);
  }

  void write_state() {
    write(keys_, values_, state_.kv, ahead_);
    state_.add_to_z(keys_);
  }

  Features<T> keys_;
  TokenRows<T> values_;
};

// In reverse, with each token's weights: dS += phi(q) (weight d(out))^T and
// dz += phi(q) denominator_grad.
template <class T>
class QuerySweep : public SweepBase<T> {
 public:
  static constexpr Sweep kSweep = Sweep::kReverse;

  QuerySweep(const Problem& problem, const Plan& plan)
      : SweepBase<T>(problem, plan), queries_(problem.key_dim), grads_(problem.value_dim) {}

 protected:
  using SweepBase<T>::problem_, SweepBase<T>::state_, SweepBase<T>::ahead_, SweepBase<T>::centre_;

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
  }

  void write_state() {
    write(queries_, grads_, state_.kv, ahead_);
    state_.add_to_z(queries_, denominator_grads_);
  }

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
    if (route.target >= 0) return state_.store_to(plan_.sums, route.target, task.head);

    this->start();
    constexpr Sees kCausal = kSweep == Sweep::kForward ? Sees::kEarlier : Sees::kLater;
    const Sees sees = problem_.causal ? kCausal : Sees::kNone;
    for_each_chunk<T>(problem_, task, route.read, kSweep,
                      [&](const Chunk<T>& chunk, const Chunk<T>& next) {
                        ahead_.clear();
                        if (problem_.causal) this->load_writers(chunk, next);
                        this->advance(chunk, next, sees);
                      });
    if (task.closes(kSweep)) this->finish(task);
  }

 private:
  using Steps::kSweep, Steps::problem_, Steps::plan_, Steps::state_, Steps::ahead_;
};

// Turns a sequence's workspace entries into running totals. Its first task does all of it.
template <class T>
void scan(const Problem& problem, const Plan& plan, const Task& task) {
  if (!task || task.segment != 0) return;
  const int size = problem.key_dim * (problem.value_dim + 1);
  for (int i = 1; i < task.sums(problem.causal); ++i) {
    const T* before = plan.sums.kv.at<T>(task.first_entry + i - 1, task.head);
    T* entry = plan.sums.kv.at<T>(task.first_entry + i, task.head);
    for (int e = 0; e < size; ++e) entry[e] += before[e];
  }
}

}  // namespace linattn::cpu::LINATTN_ISA
