// The forward pass: a softmax that is rescaled whenever a tile raises a query's highest score.
#pragma once

#include "cpu/window/sweep.h"

namespace linattn::cpu::window::LINATTN_ISA {

template <class T>
class Output {
 public:
  using OwnTask = Task<false>;

  explicit Output(const Problem& problem)
      : problem_(problem),
        keys_(Operand::kScores, problem.key.width, true),
        values_(Operand::kValues, problem.value.width, false),
        numerators_(kBlock, problem.value.width) {}

  void run(const OwnTask& task) {
    keys_.load_own(task);
    numerators_.clear();
    for (T& x : highest_) x = -kInfinity<T>;
    for (T& x : sums_) x = 0;
    const auto load_tile = [&](int run, Range tile) {
      keys_.load_others(task, run, tile);
      values_.load_others(task, run, tile);
    };
    for_each_meeting<T>(task, load_tile, [&](const Meeting<T>& meeting) { attend(meeting); });
    for (int i = 0; i < task.size(); ++i) {
      finish_output(problem_, task.history().batch(), task.head(), task.token(i), numerators_[i],
                    highest_[i], sums_[i]);
    }
  }

 private:
  static constexpr int kVectors = kChunk / kLanes<T>;

  void attend(const Meeting<T>& meeting) {
    const View<T> scores = scores_;
    T* highest = highest_ + meeting.first_own;
    T* sums = sums_ + meeting.first_own;
    meeting.multiply(keys_, T(problem_.scale), -kInfinity<T>, scores);

    T shifts[kChunk];
    T kept[kChunk];  // what the earlier sums are multiplied by
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      const Vec<T> before = load(highest + i);
      const Vec<T> now = highest_of(before, meeting.rows, i);
      store(highest + i, now);
      store(shifts + i, shift_for<T>(now));
      store(kept + i, exp_of<T>(before - shift_for<T>(now)));
    }

    Vec<T> added[kVectors] = {};
    meeting.exponentiate(
        scores, [&](int /*j*/, int i) LINATTN_LAMBDA { return load(shifts + i); },
        [&](Vec<T> weight, int /*j*/, int i) LINATTN_LAMBDA {
          added[kVectors == 1 ? 0 : i / kLanes<T>] += weight;
          return weight;
        });
    for (int i = 0; i < kChunk; i += kLanes<T>)
      store(sums + i, load(sums + i) * load(kept + i) + added[i / kLanes<T>]);
    meeting.accumulate(scores, values_, kept, numerators_);
  }

  // A NaN is passed over here. Its exponential carries it on.
  Vec<T> highest_of(Vec<T> before, int rows, int column) const {
    const auto higher = [](Vec<T> x, Vec<T> most) LINATTN_LAMBDA { return x > most ? x : most; };
    Vec<T> chains[4] = {before, before, before, before};
    for (int j = 0; j < rows; j += 4) {
      each<4>([&](int r)
                  LINATTN_LAMBDA { chains[r] = higher(load(scores_[j + r] + column), chains[r]); });
    }
    return higher(higher(chains[0], chains[1]), higher(chains[2], chains[3]));
  }

  const Problem& problem_;
  Operands<T> keys_;  // and the task's own queries
  Operands<T> values_;
  Matrix<T> scores_{kTileRows + kRowStep, kChunk};
  Matrix<T> numerators_;
  T highest_[kBlock] = {};
  T sums_[kBlock] = {};
};

}  // namespace linattn::cpu::window::LINATTN_ISA
