// The two steps of "l2norm" that need whole rows of q and k: before all rounds, and after them.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated::gradients {

// A row takes 8, 16 or 32 lanes, and a thread has several rows in flight.
template <class R>
class L2Norm {
  using Half = typename R::Half;
  static constexpr int kRows = 8;

 public:
  LINATTN_DEVICE explicit L2Norm(int key_dim)
      : memory_(Memory<R>::get()),
        log2_lanes_(key_dim <= 64    ? 3
                    : key_dim <= 128 ? 4
                                     : 5) {}

  LINATTN_DEVICE void find_factors() const {
    for_each_batch([&](int input, int first) {
      Half rows[kRows];
      load(Tensors::kInputs, input, first, rows);
      float squares[kRows];
      find_dots(rows, rows, squares);
#pragma unroll
      for (int n = 0; n < kRows; ++n) {
        if (place() == 0) memory_.norms[input][first + n] = inverse_norm(squares[n]);
      }
    });
  }

  // Takes the part along each input out of its gradient, which the block has stored.
  LINATTN_DEVICE void project() const {
    for_each_batch([&](int input, int first) {
      Half rows[kRows];
      Half grads[kRows];
      load(Tensors::kInputs, input, first, rows);
      load(Tensors::kInputGrads, input, first, grads);
      float along[kRows];
      find_dots(rows, grads, along);
      const SpanRows to = memory_.tensors[Tensors::kInputGrads + input];
#pragma unroll
      for (int n = 0; n < kRows; ++n) {
        if (!is_live(input, first + n)) continue;
        const float norm = memory_.norms[input][first + n];
        const Floats part = times(rows[n], RowValues::all(along[n] * norm * norm));
        to.store(first + n, place(), Half::from(minus(times(grads[n]), part)));
      }
    });
  }

 private:
  LINATTN_DEVICE int place() const { return (thread_index() & ((1 << log2_lanes_) - 1)) * 16; }
  LINATTN_DEVICE bool is_live(int input, int token) const { return memory_.is_live(input, token); }

  // Calls visit(input, first token) on each of this thread's batches of rows.
  template <class Visit>
  LINATTN_DEVICE void for_each_batch(Visit visit) const {
    static_assert(2 * R::kSpan % (kThreads / 8 * kRows) == 0);
#pragma unroll 1
    for (int n = thread_index(); n < 2 * R::kSpan / kRows << log2_lanes_; n += kThreads) {
      const int row = (n >> log2_lanes_) * kRows;
      visit(row / R::kSpan, row % R::kSpan);
    }
  }

  LINATTN_DEVICE void load(int tensors, int input, int first, Half (&to)[kRows]) const {
    const SpanRows rows = memory_.tensors[tensors + input];
#pragma unroll
    for (int n = 0; n < kRows; ++n)
      to[n] = rows.load<Half>(first + n, place(), is_live(input, first + n));
  }

  LINATTN_DEVICE void find_dots(const Half (&a)[kRows], const Half (&b)[kRows],
                                float (&dots)[kRows]) const {
#pragma unroll
    for (int n = 0; n < kRows; ++n) dots[n] = dot(a[n], b[n]);
#pragma unroll 1
    for (int step = 1; step < 1 << log2_lanes_; step *= 2) {
#pragma unroll
      for (float& sum : dots) sum += __shfl_xor_sync(~0U, sum, step);
    }
  }

  Memory<R>& memory_;
  int log2_lanes_;
};

}  // namespace linattn::cuda::attention::gated::gradients
