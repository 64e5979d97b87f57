// The entry point of one instruction set. The build compiles this file once for each.
#include "cpu/norm/kernels.h"

#include "cpu/norm/passes.h"

namespace linattn::cpu::norm::LINATTN_ISA {
namespace {

template <class Pass>
void take_tasks(const Problem& problem, std::int64_t rows_per_task, Queue& queue) {
  Pass pass(problem);
  for (std::int64_t task = 0; take(queue, task);) {
    const std::int64_t first = task * rows_per_task;
    for_each_batch(problem, first, lesser(rows_per_task, problem.rows() - first), pass);
    if constexpr (requires { pass.store_share(0); }) pass.store_share(task);
  }
}

template <class T>
void normalize_as(const Problem& problem, std::int64_t rows_per_task, Queue& queue) {
  (problem.backward ? take_tasks<Backward<T>> : take_tasks<Forward<T>>)(problem, rows_per_task,
                                                                        queue);
}

void run(const Problem& problem, std::int64_t rows_per_task, Queue& queue) {
  const FlushSubnormals flush;
  (problem.x.dtype == DType::kFloat64 ? normalize_as<double>
                                      : normalize_as<float>)(problem, rows_per_task, queue);
}

}  // namespace

extern const Kernels kKernels{run};

}  // namespace linattn::cpu::norm::LINATTN_ISA
