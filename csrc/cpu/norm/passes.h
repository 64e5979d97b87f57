// The forward and the backward pass on a batch of groups. Each first takes the gates and the sums
// of all groups, and then stores their results. Scratch has a row for each group.
#pragma once

#include <new>

#include "cpu/norm/batch.h"
#include "cpu/tiles/sigmoid.h"
#include "norm/algebra.h"

namespace linattn::cpu::norm::LINATTN_ISA {

// kVectors whole vectors of a group, or with kVectors = 0 the part of one that ends it.
template <class T, int kVectors>
struct Columns {
  static constexpr int kCount = greater(kVectors, 1);

  int first;
  int size;  // of the group

  LINATTN_INLINE int operator[](int n) const { return first + n * kLanes<T>; }

  template <class Stored>
  LINATTN_INLINE Vec<T> read(const Stored* group, int n) const {
    return kVectors > 0 ? load(group + (*this)[n]) : load_some<T>(group + first, size - first);
  }

  template <class Stored>
  LINATTN_INLINE void write(Stored* group, int n, Vec<T> x) const {
    kVectors > 0 ? store(group + (*this)[n], x) : store_some<T>(group + first, x, size - first);
  }
};

// Calls visit(columns) across a group, with kVectors vectors at a time where it can.
template <class T, int kVectors, class Visit>
LINATTN_INLINE void for_columns(int size, Visit visit) {
  int c = 0;
  for (; c + kVectors * kLanes<T> <= size; c += kVectors * kLanes<T>)
    visit(Columns<T, kVectors>{c, size});
  if constexpr (kVectors > 1) {
    for (; c + kLanes<T> <= size; c += kLanes<T>) visit(Columns<T, 1>{c, size});
  }
  if (c < size) visit(Columns<T, 0>{c, size});
}

// Rows of whole vectors, which start undefined. Those of a decode step fit the stack, and an
// allocation would take as long as its arithmetic.
template <class T>
class Scratch : public View<T> {
 public:
  Scratch(int rows, int width) : View<T>{local_, padded(width)} {
    const std::size_t bytes = rows * this->stride * sizeof(T);
    if (bytes > sizeof local_) this->data = static_cast<T*>(::operator new(bytes, kAlignment));
  }
  ~Scratch() {
    if (this->data != local_) ::operator delete(this->data, kAlignment);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};

  alignas(kCacheLine) T local_[8192 / sizeof(T)];
};

// What both passes hold.
template <class T>
class Pass {
 protected:
  explicit Pass(const Problem& problem)
      : problem_(problem), size_(problem.group_size), weights_(problem.groups, size_) {
    for (int g = 0; g < problem.groups; ++g) {
      if (problem.weight) {
        widen_row(problem.weight.dtype, problem.weight.at({}, g * size_), size_, weights_[g]);
      } else {
        for (int c = 0; c < size_; c += kLanes<T>) store(weights_[g] + c, splat(T(1)));
      }
    }
  }

  // Calls visit(n, gate) for each vector of these columns. Without a gate its sigmoid is 1.
  template <class Part, class Stored, class Visit>
  LINATTN_INLINE static void for_gates(const Part& columns, const Stored* gates, Visit visit) {
    constexpr int kCount = Part::kCount;
    Vec<T> p[kCount];
    Vec<T> sigmoids[kCount];
    if (gates == nullptr) {
      each<kCount>([&](int n) LINATTN_LAMBDA { p[n] = sigmoids[n] = splat(T(1)); });
    } else {
      each<kCount>([&](int n) LINATTN_LAMBDA { p[n] = columns.read(gates, n); });
      sigmoid<T>(p, sigmoids);
    }
    each<kCount>([&](int n) LINATTN_LAMBDA { visit(n, Gate<Vec<T>>{p[n], sigmoids[n]}); });
  }

  // Replaces each sum of squares with its group's r.
  LINATTN_INLINE void invert(T (&sums)[Batch::kMostGroups]) const {
    const auto eps = static_cast<T>(problem_.eps);
    for (T& sum : sums) {
      const T mean = sum * share_of_one_ + eps;
      sum = 1 / (sizeof(T) == 4 ? __builtin_sqrtf(mean) : static_cast<T>(__builtin_sqrt(mean)));
    }
  }

  const Problem& problem_;
  const int size_;
  const T share_of_one_ = 1 / static_cast<T>(size_);  // of a mean
  Scratch<T> weights_;
};

template <class T>
class Forward : Pass<T> {
 public:
  explicit Forward(const Problem& problem)
      : Pass<T>(problem), gated_(Batch::capacity(problem), size_) {}

  void run(const Batch& batch) {
    with_storage<T>(batch.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      T scales[Batch::kMostGroups] = {};
      for (int i = 0; i < batch.count; ++i) scales[i] = gate_and_sum<Stored>(batch, i);
      this->invert(scales);
      for (int i = 0; i < batch.count; ++i) {
        write_row<T>(batch.result.at<Stored>(i), size_,
                     [r = scales[i], u = gated_[i], weights = weights_[batch.place(i)]](int c)
                         LINATTN_LAMBDA { return load(u + c) * r * load(weights + c); });
      }
    });
  }

 private:
  using Pass<T>::problem_, Pass<T>::size_, Pass<T>::weights_;

  // Keeps group i's u, and returns its sum of squares. The arithmetic hides the wait for the
  // output's cache lines.
  template <class Stored>
  LINATTN_INLINE T gate_and_sum(const Batch& batch, int i) {
    const bool silu = problem_.silu;
    const bool gate_first = problem_.gate_first;
    const Stored* xs = batch.x.at<Stored>(i);
    const Stored* gates = batch.gate.at<Stored>(i);
    const Stored* out = batch.result.at<Stored>(i);
    T* gated = gated_[i];
    Vec<T> squares{};
    for_columns<T, 4>(size_, [&](auto columns) LINATTN_LAMBDA {
      this->for_gates(columns, gates, [&](int n, Gate<Vec<T>> gate) LINATTN_LAMBDA {
        __builtin_prefetch(out + columns[n], 1);
        const Vec<T> x = columns.read(xs, n);
        const Vec<T> u = x * gate.factor(silu);
        store(gated + columns[n], u);
        const Vec<T> normed = gate_first ? u : x;
        squares += normed * normed;
      });
    });
    return sum_lanes<T>(squares);
  }

  Scratch<T> gated_;  // u
};

template <class T>
class Backward : Pass<T> {
 public:
  explicit Backward(const Problem& problem)
      : Pass<T>(problem),
        factors_(Batch::capacity(problem), size_),
        slopes_(Batch::capacity(problem), size_),
        share_(problem.groups, size_) {}

  void run(const Batch& batch) {
    with_storage<T>(batch.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      T scales[Batch::kMostGroups] = {};
      T products[Batch::kMostGroups];
      for (int i = 0; i < batch.count; ++i) gate_and_sum<Stored>(batch, i, scales[i], products[i]);
      this->invert(scales);
      for (int i = 0; i < batch.count; ++i)
        store_gradients<Stored>(batch, i,
                                Scales<T>::of(scales[i], products[i] * this->share_of_one_));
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
  using Pass<T>::problem_, Pass<T>::size_, Pass<T>::weights_;

  // Keeps group i's factors and their slopes, and sums n^2 and dout w u.
  template <class Stored>
  LINATTN_INLINE void gate_and_sum(const Batch& batch, int i, T& sum_of_squares,
                                   T& sum_of_products) {
    const bool silu = problem_.silu;
    const bool gate_first = problem_.gate_first;
    const Stored* xs = batch.x.at<Stored>(i);
    const Stored* gates = batch.gate.at<Stored>(i);
    const Stored* grads = batch.grad_out.at<Stored>(i);
    const T* weights = weights_[batch.place(i)];
    T* factors = factors_[i];
    T* slopes = slopes_[i];
    Vec<T> squares{};
    Vec<T> products{};
    for_columns<T, 4>(size_, [&](auto columns) LINATTN_LAMBDA {
      this->for_gates(columns, gates, [&](int n, Gate<Vec<T>> gate) LINATTN_LAMBDA {
        const int c = columns[n];
        __builtin_prefetch(batch.result.at<Stored>(i) + c, 1);
        if (gates != nullptr) __builtin_prefetch(batch.grad_gate.at<Stored>(i) + c, 1);
        const Vec<T> x = columns.read(xs, n);
        const Vec<T> factor = gate.factor(silu);
        const Vec<T> u = x * factor;
        store(factors + c, factor);
        store(slopes + c, gate.slope(silu));
        const Vec<T> normed = gate_first ? u : x;
        squares += normed * normed;
        products += columns.read(grads, n) * load(weights + c) * u;
      });
    });
    sum_of_squares = sum_lanes<T>(squares);
    sum_of_products = sum_lanes<T>(products);
  }

  template <class Stored>
  LINATTN_INLINE void store_gradients(const Batch& batch, int i, Scales<T> scales) {
    const bool gate_first = problem_.gate_first;
    const Stored* xs = batch.x.at<Stored>(i);
    const Stored* grads = batch.grad_out.at<Stored>(i);
    const T* weights = weights_[batch.place(i)];
    const T* factors = factors_[i];
    const T* slopes = slopes_[i];
    Stored* grad_x = batch.result.at<Stored>(i);
    Stored* grad_gate = batch.grad_gate.at<Stored>(i);
    T* share = share_[batch.place(i)];
    for_columns<T, 1>(size_, [&](auto columns) LINATTN_LAMBDA {
      const int c = columns[0];
      const auto gradients =
          channel_gradients(columns.read(xs, 0), load(factors + c), load(weights + c),
                            columns.read(grads, 0), scales, gate_first);
      columns.write(grad_x, 0, gradients.x);
      if (grad_gate != nullptr) columns.write(grad_gate, 0, gradients.factor * load(slopes + c));
      store(share + c, load(share + c) + gradients.weight);
    });
  }

  Scratch<T> factors_, slopes_;
  Matrix<T> share_;
};

}  // namespace linattn::cpu::norm::LINATTN_ISA
