// The centre by which a worker's state and values are shifted; see attention/centre.h.
#pragma once

#include "attention/centre.h"
#include "cpu/attention/chunk.h"
#include "cpu/attention/scans.h"
#include "cpu/attention/state.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class Centre {
 public:
  explicit Centre(const Problem& problem) : problem_(problem), row_(1, problem.value_dim) {}

  // Null in a pass that has none.
  T* get() const { return is_centred(problem_) ? row_[0] : nullptr; }

  // For a state that is already shifted by `centre`. Null stands for zero, here and below.
  void set(const T* centre) {
    row_.clear();
    if (centre != nullptr) std::memcpy(row_[0], centre, problem_.value_dim * sizeof(T));
  }

  // Shifts S, or in reverse dz, to another centre.
  void move(State<T>& state, Sweep sweep, const T* centre) {
    alignas(kVectorBytes) T change[kMaxDim];
    std::memcpy(change, row_[0], row_.columns * sizeof(T));
    set(centre);
    for (int c = 0; c < row_.columns; c += kLanes<T>)
      store(change + c, load(row_[0] + c) - load(change + c));
    for (int k = 0; k < problem_.key_dim; ++k) {
      T* kv = state.kv[k];
      const T z = state.z(0, k);
      if (sweep == Sweep::kReverse) {
        state.z[0][k] = z + dot(kv, change, row_.columns);
        continue;
      }
      for (int c = 0; c < row_.columns; c += kLanes<T>)
        store(kv + c, load(kv + c) - load(change + c) * z);
    }
  }

  // Writes the centre of the span that `state` is about to enter.
  void choose(const State<T>& state, const Task& task, const Span& span, T* centre) const {
    const int key_dim = problem_.key_dim;
    Features<T> first_key(key_dim);
    Chunk<T>(problem_, task, span.tokens.slice(0, 1))
        .load_features(problem_.key, Side::kKey, first_key);
    double log_decays[kMaxDim];
    total_log_decays<T>(problem_, task, span.tokens, log_decays);
    CentreWeights<T> weights;
    T row_weights[kMaxDim];
    T survives = 1;
    for (int k = 0; k < key_dim; ++k) {
      if (k < problem_.log_decay.width)
        survives = exp_of<T>(splat(log_survival<T>(log_decays[k])))[0];
      weights.add_channel(state.z(0, k), first_key(0, k), survives);
      row_weights[k] = weights.row_weight(state.z(0, k), survives);
    }
    alignas(kVectorBytes) T mean[kMaxDim];
    std::memset(mean, 0, row_.columns * sizeof(T));
    if (weights.needs_sample()) add_mean(task, Sample(problem_, task, span), mean);
    write_row<T>(centre, problem_.value_dim, [&](int c) {
      Vec<T> rows{};
      for (int k = 0; k < key_dim; ++k) rows += load(state.kv[k] + c) * row_weights[k];
      return weights.centre(rows, load(row_[0] + c), load(mean + c));
    });
  }

 private:
  void add_mean(const Task& task, const Sample& sample, T* mean) const {
    const int width = problem_.value_dim;
    Matrix<T> values(sample.size(), width);
    T norms[Sample::kMaxSize];
    for (int i = 0; i < sample.size(); ++i) {
      Vec<T> norm{};
      with_storage<T>(problem_.dtype, [&]<class Stored>() {
        read_row(problem_.value.at<Stored>(task.batch, task.head, sample.token(i)), width,
                 values[i], [&](Vec<T> x, int) {
                   norm += x < 0 ? -x : x;
                   return x;
                 });
      });
      const bool ignored = problem_.mask.ignores(task.batch, sample.token(i));
      norms[i] = ignored ? T(__builtin_nan("")) : sum_lanes<T>(norm);
    }
    const std::uint32_t members = sample.members(norms);
    for (int i = 0; i < sample.size(); ++i) {
      if ((members >> i & 1) == 0) continue;
      const T weight = 1 / T(__builtin_popcount(members));
      for (int c = 0; c < width; c += kLanes<T>)
        store(mean + c, load(mean + c) + load(values[i] + c) * weight);
    }
  }

  const Problem& problem_;
  Matrix<T> row_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
