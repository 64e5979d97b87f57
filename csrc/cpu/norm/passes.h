// The forward and the backward pass on a batch of groups. Each stage reads or writes one tensor, so
// the tensors' dtypes are independent. Scratch has a row for each group, padded with zeros.
#pragma once

#include "cpu/norm/batch.h"
#include "cpu/tiles/sigmoid.h"
#include "norm/algebra.h"

namespace linattn::cpu::norm::LINATTN_ISA {

// A sum of products. Successive terms go to different vectors, so that none waits for the last.
template <class T>
class Products {
 public:
  LINATTN_INLINE void add(Vec<T> a, Vec<T> b) {
    const Vec<T> sum = next_ + a * b;
    next_ = last_;
    last_ = sum;
  }
  LINATTN_INLINE T total() const { return sum_lanes<T>(next_ + last_); }

 private:
  Vec<T> next_ = {}, last_ = {};
};

// What both passes hold.
template <class T>
class Pass {
 protected:
  explicit Pass(const Problem& problem)
      : problem_(problem),
        size_(problem.group_size),
        share_of_one_(T(1) / static_cast<T>(size_)),
        weights_(problem.groups, size_),
        gates_(Batch::capacity(problem), size_) {
    for (int g = 0; g < problem.groups; ++g) {
      if (problem.weight) {
        read(problem.weight.dtype, problem.weight.at({}, g * size_), weights_[g]);
      } else {
        fill_with_ones(weights_[g]);
      }
    }
    for (int i = 0; !problem.gate && i < gates_.rows; ++i) fill_with_ones(gates_[i]);
  }

  void read(DType dtype, const std::byte* from, T* to) const {
    with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
      read_row(reinterpret_cast<const Stored*>(from), size_, to,
               [](Vec<T> x, int) LINATTN_LAMBDA { return x; });
    });
  }

  // Fills gates_ with silu or sigmoid of each gate. Without a gate it keeps its ones.
  void activate(const Batch& batch, bool silu) {
    if (!problem_.gate) return;
    const auto apply = [=]<int kCount>(Vec<T>(&p)[kCount]) LINATTN_LAMBDA {
      Vec<T> sigmoids[kCount];
      sigmoid<T>(p, sigmoids);
      each<kCount>([&](int i)
                       LINATTN_LAMBDA { p[i] = Gate<Vec<T>>{p[i], sigmoids[i]}.factor(silu); });
    };
    for_each_group<T>(batch, problem_.gate.dtype,
                      [&]<class Stored>(int i, const Batch::Group& group) LINATTN_LAMBDA {
                        map_row<4>(reinterpret_cast<const Stored*>(group.gate), size_, gates_[i],
                                   apply);
                      });
  }

  LINATTN_INLINE T inverse_rms(const Products<T>& squares) const {
    const T mean = squares.total() * share_of_one_ + static_cast<T>(problem_.eps);
    if constexpr (sizeof(T) == 4) {
      return 1 / __builtin_sqrtf(mean);
    } else {
      return 1 / __builtin_sqrt(mean);
    }
  }

  const Problem& problem_;
  const int size_;
  const T share_of_one_;  // of a mean
  Matrix<T> weights_;
  Matrix<T> gates_;

 private:
  void fill_with_ones(T* row) const {
    for (int c = 0; c < size_; ++c) row[c] = 1;
  }
};

template <class T>
class Forward : Pass<T> {
 public:
  explicit Forward(const Problem& problem) : Pass<T>(problem), gated_(gates_.rows, size_) {}

  void run(const Batch& batch) {
    const int size = size_;
    const bool gate_first = problem_.gate_first;
    T scales[Batch::kMostGroups];
    this->activate(batch, problem_.silu);
    for_each_group<T>(batch, problem_.x.dtype,
                      [&]<class Stored>(int i, const Batch::Group& group) LINATTN_LAMBDA {
                        const T* factors = gates_[i];
                        Products<T> squares;
                        read_row(reinterpret_cast<const Stored*>(group.x), size, gated_[i],
                                 [&](Vec<T> x, int c) LINATTN_LAMBDA {
                                   const Vec<T> u = x * load(factors + c);
                                   const Vec<T> n = gate_first ? u : x;
                                   squares.add(n, n);
                                   return u;
                                 });
                        scales[i] = this->inverse_rms(squares);
                      });
    for_each_group<T>(batch, problem_.x.dtype,
                      [&]<class Stored>(int i, const Batch::Group& group) LINATTN_LAMBDA {
                        write_row<T>(
                            reinterpret_cast<Stored*>(problem_.out.data) + group.element, size,
                            [r = scales[i], u = gated_[i], weights = weights_[group.number]](int c)
                                LINATTN_LAMBDA { return load(u + c) * r * load(weights + c); });
                      });
  }

 private:
  using Pass<T>::problem_, Pass<T>::size_, Pass<T>::weights_, Pass<T>::gates_;

  Matrix<T> gated_;  // u
};

// gates_ holds sigmoids here, from which follow both the factor and its slope.
template <class T>
class Backward : Pass<T> {
 public:
  explicit Backward(const Problem& problem)
      : Pass<T>(problem),
        x_(gates_.rows, size_),
        raw_gates_(gates_.rows, size_),
        grads_(gates_.rows, size_),
        share_(problem.groups, size_),
        silu_(problem.silu && problem.gate) {}

  void run(const Batch& batch) {
    Scales<T> scales[Batch::kMostGroups];
    this->activate(batch, false);
    for (int i = 0; i < batch.count; ++i) {
      const Batch::Group& group = batch.groups[i];
      this->read(problem_.x.dtype, group.x, x_[i]);
      this->read(problem_.x.dtype, group.grad_out, grads_[i]);
      if (silu_) this->read(problem_.gate.dtype, group.gate, raw_gates_[i]);
      scales[i] = scales_of(i, weights_[group.number]);
    }
    for_each_group<T>(batch, problem_.x.dtype,
                      [&]<class Stored>(int i, const Batch::Group& group) LINATTN_LAMBDA {
                        store_x_gradient(
                            i, group.number, scales[i],
                            reinterpret_cast<Stored*>(problem_.grad.x.data) + group.element);
                      });
    if (!problem_.gate) return;
    for_each_group<T>(
        batch, problem_.gate.dtype,
        [&]<class Stored>(int i, const Batch::Group& group) LINATTN_LAMBDA {
          write_row<T>(reinterpret_cast<Stored*>(problem_.grad.gate.data) + group.element, size_,
                       [gates = gates_of(i), grads = grads_[i], silu = silu_](int c)
                           LINATTN_LAMBDA { return load(grads + c) * gates[c].slope(silu); });
        });
  }

  // Stores the weight's gradient from the rows since the last call.
  void store_share(std::int64_t share) {
    if (!problem_.grad.shares) return;
    T* to = reinterpret_cast<T*>(problem_.grad.shares.data) + share * problem_.channels();
    for (int g = 0; g < problem_.groups; ++g, to += size_)
      std::memcpy(to, share_[g], size_ * sizeof(T));
    share_.clear();
  }

 private:
  using Pass<T>::problem_, Pass<T>::size_, Pass<T>::weights_, Pass<T>::gates_;

  struct GateRow {
    const T *raw, *sigmoids;
    LINATTN_INLINE Gate<Vec<T>> operator[](int c) const {
      return {load(raw + c), load(sigmoids + c)};
    }
  };

  LINATTN_INLINE GateRow gates_of(int i) const { return {raw_gates_[i], gates_[i]}; }

  LINATTN_INLINE Scales<T> scales_of(int i, const T* weights) const {
    Products<T> squares;
    Products<T> products;
    for (int c = 0; c < size_; c += kLanes<T>) {
      const Vec<T> x = load(x_[i] + c);
      const Vec<T> u = x * gates_of(i)[c].factor(silu_);
      const Vec<T> n = problem_.gate_first ? u : x;
      squares.add(n, n);
      products.add(load(grads_[i] + c) * load(weights + c), u);
    }
    return Scales<T>::of(this->inverse_rms(squares), products.total() * this->share_of_one_);
  }

  // Also adds to the share, and replaces the output's gradient in grads_ with the factor's.
  template <class Stored>
  LINATTN_INLINE void store_x_gradient(int i, int number, Scales<T> scales, Stored* to) {
    const GateRow gates = gates_of(i);
    const T* x = x_[i];
    const T* weights = weights_[number];
    T* grads = grads_[i];
    T* share = share_[number];
    write_row<T>(to, size_,
                 [=, silu = silu_, gate_first = problem_.gate_first](int c) LINATTN_LAMBDA {
                   const auto gradients =
                       channel_gradients(load(x + c), gates[c].factor(silu), load(weights + c),
                                         load(grads + c), scales, gate_first);
                   store(grads + c, gradients.factor);
                   store(share + c, load(share + c) + gradients.weight);
                   return gradients.x;
                 });
  }

  Matrix<T> x_, raw_gates_, grads_, share_;
  const bool silu_;
};

}  // namespace linattn::cpu::norm::LINATTN_ISA
