// The backward passes; window/problem.h has their equations. Each forms the scores anew.
#pragma once

#include "cpu/window/sweep.h"

namespace linattn::cpu::window::LINATTN_ISA {

template <class T>
class Deltas {
 public:
  using OwnTask = Task<false>;

  explicit Deltas(const Problem& problem) : problem_(problem) {}

  void run(const OwnTask& task) {
    const int width = problem_.value.width;
    for (int i = 0; i < task.size(); ++i) {
      const std::int64_t token = task.token(i);
      const auto dot_with = [&](const Rows& rows) {
        read(Row{task.of_query(rows, task.head(), token), problem_.dtype}, width, part_);
        return dot(upstream_, part_, width);
      };
      read(task.own_row(Operand::kValues, i), width, upstream_);
      task.of_query<Mix<T>>(problem_.mixes, task.head(), token)
          ->save_deltas(problem_, task.history().batch(), task.head(), token,
                        dot_with(problem_.near), problem_.far ? dot_with(problem_.far) : 0);
    }
  }

 private:
  const Problem& problem_;
  alignas(kVectorBytes) T upstream_[kMaxWidth] = {};
  alignas(kVectorBytes) T part_[kMaxWidth] = {};
};

// dq of the task's own queries, or dk and dv of its own keys.
template <class T, bool kOwnsKeys>
class Gradient {
 public:
  using OwnTask = Task<kOwnsKeys>;

  explicit Gradient(const Problem& problem)
      : problem_(problem),
        scores_of_(Operand::kScores, problem.key.width, true),
        values_of_(Operand::kValues, problem.value.width, true),
        grads_(kBlock, problem.key.width),
        value_grads_(kOwnsKeys ? kBlock : 0, problem.value.width) {}

  void run(const OwnTask& task) {
    scores_of_.load_own(task);
    values_of_.load_own(task);
    grads_.clear();
    value_grads_.clear();
    if (!kOwnsKeys) load_queries(task, task.head(), {task.token(0), task.token(task.size())});
    const auto load_tile = [&](int run, Range tile) {
      scores_of_.load_others(task, run, tile);
      values_of_.load_others(task, run, tile);
      if (kOwnsKeys) load_queries(task, task.head() + run, tile);
    };
    for_each_meeting<T>(task, load_tile, [&](const Meeting<T>& meeting) { add_terms(meeting); });
    for (int i = 0; i < task.size(); ++i) {
      add(grads_[i], T(problem_.scale), grads_.width, task.own_grad(Operand::kScores, i));
      if (kOwnsKeys)
        add(value_grads_[i], T(1), value_grads_.width, task.own_grad(Operand::kValues, i));
    }
  }

 private:
  static constexpr int kQueries = greater(kBlock, kTileRows + kRowStep);

  void load_queries(const OwnTask& task, int head, Range queries) {
    for (int n = 0; n < queries.size(); ++n) {
      const auto& terms =
          *task.template of_query<QueryTerms<T>>(problem_.grad.terms, head, queries.begin + n);
      shifts_[n] = terms.shift;
      factors_[n] = terms.factor;
      deltas_[n] = terms.delta;
    }
  }

  void add_terms(const Meeting<T>& meeting) {
    const View<T> shares = shares_;
    const View<T> score_grads = score_grads_;
    const auto of_query = [&](const T* all, int j, int i) LINATTN_LAMBDA {
      return kOwnsKeys ? splat(all[meeting.first_other + j]) : load(all + meeting.first_own + i);
    };
    meeting.multiply(scores_of_, T(problem_.scale), -kInfinity<T>, shares);
    meeting.multiply(values_of_, 1, 0, score_grads);
    meeting.exponentiate(
        shares, [&](int j, int i) LINATTN_LAMBDA { return of_query(shifts_, j, i); },
        [&](Vec<T> weight, int j, int i) LINATTN_LAMBDA {
          const Vec<T> share = weight * of_query(factors_, j, i);
          store(score_grads[j] + i, share * (load(score_grads[j] + i) - of_query(deltas_, j, i)));
          return share;
        });
    meeting.accumulate(score_grads, scores_of_, nullptr, grads_);
    if (kOwnsKeys) meeting.accumulate(shares, values_of_, nullptr, value_grads_);
  }

  const Problem& problem_;
  Operands<T> scores_of_;  // queries and keys
  Operands<T> values_of_;  // d(out) and values
  Matrix<T> shares_{kTileRows + kRowStep, kChunk};
  Matrix<T> score_grads_{kTileRows + kRowStep, kChunk};
  Matrix<T> grads_;  // of the own queries or keys
  Matrix<T> value_grads_;
  // Of the own queries, or of those in the tile.
  T shifts_[kQueries] = {};
  T factors_[kQueries] = {};
  T deltas_[kQueries] = {};
};

}  // namespace linattn::cpu::window::LINATTN_ISA
