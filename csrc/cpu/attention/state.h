// A worker's copy of one head's state, or of its gradient.
#pragma once

#include <optional>

#include "cpu/attention/features.h"
#include "cpu/attention/products.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// How a state lies in memory. By default it is in the state dtype, with K before V.
struct StateFormat {
  DType dtype = DType::kFloat32;  // only half precision makes a difference
  bool values_first = false;
};

// The format of Problem::initial and Problem::final.
LINATTN_INLINE StateFormat callers_format(const Problem& problem) {
  return {problem.pool_dtype, problem.values_first};
}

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
  void load_from(const StateRows& from, std::int64_t row, int head, StateFormat format = {}) {
    const auto same = [](Vec<T> x, int) LINATTN_LAMBDA { return x; };
    const bool transposes = from.kv && format.values_first;
    Matrix<T>& to = transposes ? transposed() : kv;
    if (!from.kv || kv.rows != key_dim_ || kv.columns != value_dim_) to.clear();
    z.clear();
    with_storage<T>(format.dtype, [&]<class Stored>() {
      for_each_row<Stored>(from.kv, row, head, format, [&](const Stored* stored, int r) {
        read_row(stored, to.width, to[r], same);
      });
      if (from.z) read_row(from.z.at<Stored>(row, head), key_dim_, z[0], same);
    });
    if (transposes) kv.transpose_from(to);
  }

  // Of the heads that share a state, only the first stores it.
  void store_to(const StateRows& to, std::int64_t row, int head, StateFormat format = {}) {
    with_storage<T>(format.dtype, [&]<class Stored>() {
      const auto store_row = [](Stored* stored, const T* from, int width) LINATTN_LAMBDA {
        write_row<T>(stored, width, [=](int c) LINATTN_LAMBDA { return load(from + c); });
      };
      if (to.z.owned_by(head)) store_row(to.z.at<Stored>(row, head), z[0], key_dim_);
      if (!to.kv.owned_by(head)) return;
      if (format.values_first) transposed().transpose_from(kv);
      const Matrix<T>& from = format.values_first ? transposed() : kv;
      for_each_row<Stored>(to.kv, row, head, format,
                           [&](Stored* stored, int r) { store_row(stored, from[r], from.width); });
    });
  }

  // What the forward pass leaves at the end of a sequence.
  void store_final(const Problem& problem, const Task& task) {
    if (const std::int64_t row = final_row(problem, task.sequence); row != kNoRow)
      store_to(problem.final, row, task.head, callers_format(problem));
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
  // Calls visit(the row in memory, its index) for the rows of one stored kv, if there is one.
  template <class Stored, class Visit>
  LINATTN_INLINE void for_each_row(Rows stored, std::int64_t row, int head, StateFormat format,
                                   Visit visit) const {
    if (!stored) return;
    std::byte* first = stored.at(row, head);
    const int count = format.values_first ? value_dim_ : key_dim_;
    for (int r = 0; r < count; ++r)
      visit(reinterpret_cast<Stored*>(first + r * stored.row_stride), r);
  }

  Matrix<T>& transposed() {
    return transposed_ ? *transposed_ : transposed_.emplace(padded(value_dim_), key_dim_);
  }

  std::optional<Matrix<T>> transposed_;  // kv on its way from or to a pool that has V before K
  int key_dim_;
  int value_dim_;
  bool normalize_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
