// The entry point of one instruction set. The build compiles this file once for each.
#include "cpu/norm/kernels.h"

#include "cpu/norm/passes.h"

namespace linattn::cpu::norm::LINATTN_ISA {
namespace {

// run_batch(batch, pass) gives a batch to the pass.
template <class Pass, class RunBatch>
void take_tasks(const Problem& problem, std::int64_t rows_per_task, Queue& queue,
                RunBatch run_batch) {
  Pass pass(problem);
  for (std::int64_t task = 0; take(queue, task);) {
    const std::int64_t first = task * rows_per_task;
    for_each_batch(problem, first, lesser(first + rows_per_task, problem.rows()),
                   [&](const Batch& batch) LINATTN_LAMBDA { run_batch(batch, pass); });
    if constexpr (requires { pass.store_share(0); }) pass.store_share(task);
  }
}

template <template <class> class Pass>
void run_pass(const Problem& problem, std::int64_t rows_per_task, Queue& queue) {
  const auto directly = [](const Batch& batch, auto& pass) { pass.run(batch); };
  if (problem.x.dtype == DType::kFloat64)
    return take_tasks<Pass<double>>(problem, rows_per_task, queue, directly);
  if (!problem.gate || problem.gate.dtype == problem.x.dtype)
    return take_tasks<Pass<float>>(problem, rows_per_task, queue, directly);
  WideCopies copies(problem);
  take_tasks<Pass<float>>(problem, rows_per_task, queue,
                          [&](const Batch& batch, auto& pass) { copies.run(batch, pass); });
}

void run(const Problem& problem, std::int64_t rows_per_task, Queue& queue) {
  const FlushSubnormals flush;
  (problem.backward ? run_pass<Backward> : run_pass<Forward>)(problem, rows_per_task, queue);
}

}  // namespace

extern const Kernels kKernels{run};

}  // namespace linattn::cpu::norm::LINATTN_ISA
