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

  // Writes the centre of the span that `state` is about to enter. It overwrites `keys` and
  // `values`.
  void choose(const State<T>& state, const Task& task, const Span& span, Features<T>& keys,
              TokenRows<T>& values, T* centre) const {
    const int key_dim = problem_.key_dim;
    bool empty = true;
    for (int k = 0; empty && k < key_dim; ++k) empty = state.z(0, k) == 0;
    const Chunk<T> token(problem_, task, centre_token(problem_, task, span, empty));
    token.load_features(problem_.key, Side::kKey, keys);
    token.load_values(problem_.value, Side::kKey, values);

    double log_decays[kMaxDim];
    total_log_decays<T>(problem_, task, span.tokens, log_decays);
    CentreWeights<T> weights;
    T row_weights[kMaxDim];
    T survives = 1;
    for (int k = 0; k < key_dim; ++k) {
      if (k < problem_.log_decay.width)
        survives = exp_of<T>(splat(log_survival<T>(log_decays[k])))[0];
      weights.add_channel(state.z(0, k), keys(0, k), survives);
      row_weights[k] = weights.row_weight(state.z(0, k), survives);
    }
    write_row<T>(centre, problem_.value_dim, [&](int c) {
      Vec<T> rows{};
      for (int k = 0; k < key_dim; ++k) rows += load(state.kv[k] + c) * row_weights[k];
      return weights.centre(rows, load(row_[0] + c), load(values[0] + c));
    });
  }

 private:
  const Problem& problem_;
  Matrix<T> row_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
