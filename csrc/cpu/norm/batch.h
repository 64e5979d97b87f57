// A batch is a few groups that go through each stage of a pass together. One small group alone is
// a chain of exp, sum, square root and division that is too long for the processor to overlap.
#pragma once

#include "cpu/norm/kernels.h"
#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::norm::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

// The groups of a batch in one tensor. The stride is in bytes.
struct Groups {
  std::byte* data = nullptr;
  std::int64_t stride = 0;

  template <class Stored>
  LINATTN_INLINE Stored* at(int i) const {
    return reinterpret_cast<Stored*>(data + i * stride);
  }
};

// Neighbouring groups of one row, or neighbouring rows if each is a single group.
struct Batch {
  static constexpr int kMostGroups = 16;

  // As many groups as leave a pass's scratch in the first cache.
  static int capacity(const Problem& problem) {
    const auto run = problem.groups > 1 ? problem.groups : problem.sizes[kRowDims - 1];
    return clamped(1024 / problem.group_size, 1,
                   static_cast<int>(lesser<std::int64_t>(run, kMostGroups)));
  }

  // The place of group i in its row.
  LINATTN_INLINE int place(int i) const { return first_place + (is_in_one_row ? i : 0); }

  int count;
  int first_place;
  bool is_in_one_row;
  DType dtype;  // of x
  Groups x, gate, grad_out;
  Groups result, grad_gate;  // the first is the output, or x's gradient
};

// Calls visit(batch) until it has seen all groups of the rows from `number` to `end`.
template <class Visit>
LINATTN_INLINE void for_each_batch(const Problem& problem, std::int64_t number, std::int64_t end,
                                   Visit visit) {
  constexpr int kLast = kRowDims - 1;
  const int capacity = Batch::capacity(problem);
  const bool is_in_one_row = problem.groups > 1;
  const std::int64_t size = problem.group_size;
  Row row = problem.row(number);
  for (int place = 0; number < end;) {
    const auto input = [&](const Input& from) LINATTN_LAMBDA -> Groups {
      if (!from) return {};
      return {const_cast<std::byte*>(from.at(row, place * problem.group_size)),
              is_in_one_row ? size * size_of(from.dtype) : from.strides[kLast]};
    };
    const auto output = [&](const Output& to) LINATTN_LAMBDA -> Groups {
      if (!to) return {};
      return {to.at((number * problem.groups + place) * size), size * size_of(to.dtype)};
    };
    const std::int64_t left = is_in_one_row
                                  ? problem.groups - place
                                  : lesser(end - number, problem.sizes[kLast] - row.index[kLast]);
    const auto count = static_cast<int>(lesser<std::int64_t>(capacity, left));
    visit(Batch{count, place, is_in_one_row, problem.x.dtype, input(problem.x), input(problem.gate),
                input(problem.grad.out), output(problem.backward ? problem.grad.x : problem.out),
                output(problem.grad.gate)});
    place += count;
    if (is_in_one_row && place < problem.groups) continue;
    const int rows = is_in_one_row ? 1 : count;
    problem.advance(row, {{0, 0, rows}});
    number += rows;
    place = 0;
  }
}

template <class T>
void widen_row(DType dtype, const std::byte* from, int size, T* to) {
  with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
    read_row(reinterpret_cast<const Stored*>(from), size, to,
             [](Vec<T> x, int) LINATTN_LAMBDA { return x; });
  });
}

// The passes take tensors of one dtype. If the gate has another than x, they run on float32 copies
// of each batch.
class WideCopies {
 public:
  explicit WideCopies(const Problem& problem)
      : problem_(problem),
        capacity_(Batch::capacity(problem)),
        rows_(5 * capacity_, problem.group_size) {}

  template <class Pass>
  void run(const Batch& batch, Pass& pass) {
    const DType gate_dtype = problem_.gate.dtype;
    Batch wide = batch;
    wide.dtype = DType::kFloat32;
    wide.x = widened(batch.x, batch.dtype, batch.count, 0);
    wide.gate = widened(batch.gate, gate_dtype, batch.count, 1);
    wide.grad_out = widened(batch.grad_out, batch.dtype, batch.count, 2);
    wide.result = stand_in(batch.result, batch.dtype, 3);
    wide.grad_gate = stand_in(batch.grad_gate, gate_dtype, 4);
    pass.run(wide);
    narrow(wide.result, batch.result, batch.dtype, batch.count);
    narrow(wide.grad_gate, batch.grad_gate, gate_dtype, batch.count);
  }

 private:
  // The n-th part of the scratch, unless the tensor is absent or float32 already.
  Groups stand_in(const Groups& groups, DType dtype, int n) const {
    if (groups.data == nullptr || dtype == DType::kFloat32) return groups;
    return {reinterpret_cast<std::byte*>(rows_[n * capacity_]),
            rows_.stride * std::int64_t{sizeof(float)}};
  }

  Groups widened(const Groups& from, DType dtype, int count, int n) const {
    const Groups to = stand_in(from, dtype, n);
    for (int i = 0; i < count && to.data != from.data; ++i)
      widen_row(dtype, from.at<std::byte>(i), rows_.width, to.at<float>(i));
    return to;
  }

  void narrow(const Groups& from, const Groups& to, DType dtype, int count) const {
    with_storage<float>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
      for (int i = 0; i < count && to.data != from.data; ++i) {
        write_row<float>(to.at<Stored>(i), rows_.width,
                         [row = from.at<float>(i)](int c) LINATTN_LAMBDA { return load(row + c); });
      }
    });
  }

  const Problem& problem_;
  const int capacity_;
  Matrix<float> rows_;
};

}  // namespace linattn::cpu::norm::LINATTN_ISA
