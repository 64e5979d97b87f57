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

  Memory* memory = nullptr;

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

template <class T>
void divisors_in(const DivisorProblem& problem, Queue& queue) {
  for (std::int64_t task = 0; take(queue, task);) run_divisors(OneThread<T>{}, problem, task);
}

void divisors(const DivisorProblem& problem, Queue& queue) {
  const FlushSubnormals flush;
  (problem.dtype == DType::kFloat64 ? divisors_in<double> : divisors_in<float>)(problem, queue);
}

}  // namespace

extern const Kernels kKernels{gates, divisors};

}  // namespace linattn::cpu::mlstm::LINATTN_ISA
