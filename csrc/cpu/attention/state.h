// A worker's copy of one head's state, or of its gradient.
#pragma once

#include "cpu/attention/features.h"
#include "cpu/attention/products.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class State {
 public:
  explicit State(const Problem& problem)
      : kv(padded(problem.key_dim), problem.value_dim),
        z(1, problem.key_dim),
        key_dim_(problem.key_dim),
        value_dim_(problem.value_dim),
        normalize_(problem.normalize) {}

  void clear() {
    kv.clear();
    z.clear();
  }

  // What `from` lacks is zero.
  void load_from(const StateRows& from, std::int64_t row, int head) {
    const auto same = [](Vec<T> x, int) LINATTN_LAMBDA { return x; };
    clear();
    for (int k = 0; from.kv && k < key_dim_; ++k) {
      read_row(from.kv.at<T>(row, head, k), value_dim_, kv[k], same);
    }
    if (from.z) read_row(from.z.at<T>(row, head), key_dim_, z[0], same);
  }

  void store_to(const StateRows& to, std::int64_t row, int head) const {
    for (int k = 0; to.kv.owned_by(head) && k < key_dim_; ++k) {
      std::memcpy(to.kv.at(row, head, k), kv[k], value_dim_ * sizeof(T));
    }
    if (to.z.owned_by(head)) std::memcpy(to.z.at(row, head), z[0], key_dim_ * sizeof(T));
  }

  // What the forward pass leaves at the end of a sequence.
  void store_final(const Problem& problem, const Task& task) const {
    store_to(problem.final, task.sequence, task.head);
    if (problem.centre) mean_value(problem.centre.at<T>(task.sequence, task.head));
  }

  // z += keys^T z_weights, where no weights means ones.
  template <class Join = NoDecay>
  void add_to_z(const TokenRows<T>& keys, const T* z_weights = nullptr, Join join = {}) {
    for (int c = 0; normalize_ && c < z.columns; c += kLanes<T>) {
      Vec<T> sum{};
      LINATTN_UNROLL
      for (int j = 0; j < kChunk; ++j) {
        sum += load(keys[j] + c) * (z_weights == nullptr ? T(1) : z_weights[j]);
      }
      store(z[0] + c, join(load(z[0] + c), sum, 0, c));
    }
  }

  // products[k] = the dot product of the two states' key channel k.
  void multiply_channels(const StateRows& other, std::int64_t row, int head, T* products) const {
    alignas(kVectorBytes) T theirs[kMaxDim];
    for (int k = 0; k < key_dim_; ++k) {
      read_row(other.kv.at<T>(row, head, k), value_dim_, theirs, [](Vec<T> x, int) { return x; });
      products[k] = dot(kv[k], theirs, value_dim_) + z(0, k) * other.z.at<T>(row, head)[k];
    }
  }

  // The mean of the values in the state, weighted by their keys; zeros if it is empty.
  void mean_value(T* mean) const {
    T total = 0;
    for (int k = 0; k < key_dim_; ++k) total += magnitude(z(0, k));
    write_row<T>(mean, value_dim_, [&](int c) {
      Vec<T> sum{};
      for (int k = 0; k < key_dim_; ++k) sum += load(kv[k] + c) * T(z(0, k) < 0 ? -1 : 1);
      return total == 0 ? Vec<T>{} : sum / total;
    });
  }

  Matrix<T> kv;
  Matrix<T> z;

 private:
  int key_dim_;
  int value_dim_;
  bool normalize_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
