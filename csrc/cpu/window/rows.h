// Single rows of the caller's tensors, and the end of a token's forward pass.
#pragma once

#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"
#include "cpu/window/kernels.h"
#include "window/mix.h"

namespace linattn::cpu::window::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// Followed by zeros to the end of the last vector.
template <class T>
LINATTN_INLINE void read(Row from, int width, T* to) {
  with_storage<T>(from.dtype, [&]<class Stored>() LINATTN_LAMBDA {
    read_row(reinterpret_cast<const Stored*>(from.data), width, to,
             [](Vec<T> x, int) LINATTN_LAMBDA { return x; });
  });
}

// to = factor from
template <class T>
LINATTN_INLINE void write(const T* from, T factor, int width, Row to) {
  with_storage<T>(to.dtype, [&]<class Stored>() LINATTN_LAMBDA {
    write_row<T>(reinterpret_cast<Stored*>(to.data), width,
                 [=](int c) LINATTN_LAMBDA { return load(from + c) * factor; });
  });
}

// Copies a row into any dtype. A null `from` stands for zeros.
template <class T>
void copy(Row from, int width, Row to) {
  const std::size_t bytes = std::size_t(width) * size_of(to.dtype);
  if (from.data == nullptr) {
    std::memset(to.data, 0, bytes);
  } else if (from.dtype == to.dtype) {
    std::memcpy(to.data, from.data, bytes);
  } else {
    alignas(kVectorBytes) T scratch[kMaxWidth];
    read(from, width, scratch);
    write<T>(scratch, 1, width, to);
  }
}

// to = factor from + other_factor other. `other` has the dtype of `to`, and may be that row.
template <class T>
LINATTN_INLINE void write_sum(const T* from, T factor, const std::byte* other, T other_factor,
                              int width, Row to) {
  with_storage<T>(to.dtype, [&]<class Stored>() LINATTN_LAMBDA {
    const auto* given = reinterpret_cast<const Stored*>(other);
    write_row<T>(reinterpret_cast<Stored*>(to.data), width, [=](int c) LINATTN_LAMBDA {
      const Vec<T> x =
          c + kLanes<T> <= width ? load(given + c) : load_some<T>(given + c, width - c);
      return load(from + c) * factor + x * other_factor;
    });
  });
}

template <class T>
LINATTN_INLINE void add(const T* from, T factor, int width, Row to) {
  write_sum<T>(from, factor, to.data, 1, width, to);
}

// `numerator` and `sum` are the sums of exp(s - shift_for(highest)) v, and of those weights.
template <class T>
void finish_output(const Problem& problem, std::int64_t batch, int head, std::int64_t token,
                   const T* numerator, T highest, T sum) {
  const auto row_in = [&](const Rows& rows) {
    return Row{rows.at(batch, head, token), problem.dtype};
  };
  const int width = problem.value.width;
  const auto mix = Mix<T>::of(problem, batch, head, token, highest, sum);
  if (problem.far) {
    write_sum(numerator, mix.factor, row_in(problem.far).data, mix.far_share, width,
              row_in(problem.out));
  } else {
    write(numerator, mix.factor, width, row_in(problem.out));
  }
  if (!problem.mixes) return;
  *problem.mixes.at<Mix<T>>(batch, head, token) = mix;
  write(numerator, sum == 0 ? 0 : 1 / sum, width, row_in(problem.near));
}

}  // namespace linattn::cpu::window::LINATTN_ISA
