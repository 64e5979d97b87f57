// The entry points of one instruction set. The build compiles this file once for each.
#include "cpu/mlstm/kernels.h"

#include "cpu/tiles/exp.h"
#include "cpu/tiles/storage.h"
#include "mlstm/divisor.h"
#include "mlstm/gates.h"

namespace linattn::cpu::mlstm::LINATTN_ISA {
namespace {

using namespace cpu::LINATTN_ISA;

template <class T>
LINATTN_INLINE T exp_of_one(T x) {
  return exp_of<T>(splat(x))[0];
}

template <class T>
LINATTN_INLINE T load_one(DType dtype, const std::byte* from) {
  if (size_of(dtype) != 2) return *reinterpret_cast<const T*>(from);
  return widen_half(dtype, *reinterpret_cast<const std::uint16_t*>(from));
}

// The Team of mlstm/scan.h.
template <class T>
struct OneThread {
  using Scalar = T;
  using Memory = Scratch<T, 4>;

  Memory* memory;

  LINATTN_INLINE Memory& scratch() const { return *memory; }
  LINATTN_INLINE T exp(T x) const { return exp_of_one(x); }

  template <class Count, class Step>
  LINATTN_INLINE void each(Count count, Step step) const {
    for (Count i = 0; i < count; ++i) step(i);
  }

  LINATTN_INLINE T load(const Planes& tensor, std::int64_t b, std::int64_t t, int h) const {
    return load_one<T>(tensor.dtype, tensor.at(b, t, h));
  }

  LINATTN_INLINE void store(const Planes& tensor, std::int64_t b, std::int64_t t, int h,
                            T x) const {
    with_storage<T>(tensor.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      auto* const to = reinterpret_cast<Stored*>(tensor.at(b, t, h));
      if constexpr (std::is_same_v<Stored, T>) {
        *to = x;
      } else {
        store_some<T>(to, splat(x), 1);
      }
    });
  }
};

template <class T, template <class> class Recurrence>
void take_heads(const GatesProblem& problem, Queue& queue) {
  typename OneThread<T>::Memory memory;
  for (std::int64_t task = 0; take(queue, task);)
    run_gates<Recurrence>(OneThread<T>{&memory}, problem, task);
}

template <class T>
void gates_in(const GatesProblem& problem, Queue& queue) {
  problem.backward ? take_heads<T, StabilizerGradient>(problem, queue)
                   : take_heads<T, Stabilizer>(problem, queue);
}

void gates(const GatesProblem& problem, Queue& queue) {
  const FlushSubnormals flush;
  (problem.dtype == DType::kFloat64 ? gates_in<double> : gates_in<float>)(problem, queue);
}

template <class T, class Stored>
LINATTN_INLINE void divide_row(const OutputProblem& problem, const RowIndex& row) {
  const auto in = [&](const Planes& x)
                      LINATTN_LAMBDA { return reinterpret_cast<Stored*>(row.in(x)); };
  const int width = problem.width;
  const auto columns = [&](const Stored* from, int c) LINATTN_LAMBDA {
    return c + kLanes<T> <= width ? load(from + c) : load_some<T>(from + c, width - c);
  };
  const Divisor<T> divisor(load_one<T>(problem.denominator.dtype, row.in(problem.denominator)),
                           exp_of_one(-*reinterpret_cast<const T*>(row.in(problem.m))),
                           static_cast<T>(problem.eps));
  const Stored* const numerator = in(problem.numerator);
  if (!problem.backward) {
    return write_row<T>(in(problem.out), width, [&](int c) LINATTN_LAMBDA {
      return columns(numerator, c) * divisor.inverse();
    });
  }
  const Stored* const grad_out = in(problem.grad.out);
  Vec<T> products{};
  write_row<T>(in(problem.grad.numerator), width, [&](int c) LINATTN_LAMBDA {
    const Vec<T> grad = columns(grad_out, c);
    products += grad * columns(numerator, c);
    return grad * divisor.inverse();
  });
  const auto grads = divisor.gradients(sum_lanes<T>(products));
  *reinterpret_cast<T*>(row.in(problem.grad.m)) = grads.m;
  write_row<T>(in(problem.grad.denominator), problem.denominator_width, [&](int c) LINATTN_LAMBDA {
    return lane_numbers<T>() + T(c) == 0 ? splat(grads.denominator) : Vec<T>{};
  });
}

template <class T>
void divide_in(const OutputProblem& problem, std::int64_t rows_per_task, Queue& queue) {
  with_storage<T>(problem.numerator.dtype, [&]<class Stored>() {
    for (std::int64_t task = 0; take(queue, task);) {
      const Range rows = Range{0, problem.rows()}.slice(task, rows_per_task);
      for (std::int64_t number = rows.begin; number < rows.end;) {
        RowIndex row = problem.row(number);
        for (; row.inner < problem.inner && number < rows.end; ++row.inner, ++number)
          divide_row<T, Stored>(problem, row);
      }
    }
  });
}

void divide(const OutputProblem& problem, std::int64_t rows_per_task, Queue& queue) {
  const FlushSubnormals flush;
  const bool is_double = problem.numerator.dtype == DType::kFloat64;
  (is_double ? divide_in<double> : divide_in<float>)(problem, rows_per_task, queue);
}

}  // namespace

extern const Kernels kKernels{gates, divide};

}  // namespace linattn::cpu::mlstm::LINATTN_ISA
