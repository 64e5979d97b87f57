// The entry point of one instruction set. The build compiles this file once for each.
#include "cpu/conv/kernels.h"

#include "cpu/conv/step.h"
#include "cpu/conv/windows.h"

namespace linattn::cpu::conv::LINATTN_ISA {
namespace {

// The walks of one band follow each other, so that a worker seldom loads new weights.
template <class Sliding>
void take_tasks(const Problem& problem, const Pass& pass, bool after_steps, Queue& queue) {
  Sliding window(problem);
  const std::int64_t walks = walk_count(problem.sequences, pass.split);
  for (std::int64_t task = 0; take(queue, task);) {
    const Walk walk(problem, pass, task % walks);
    window.move_to(walk.batch(), static_cast<int>(task / walks) * kBand);
    walk.clear_margins(window);
    if (!after_steps || !is_stepped(walk.rows())) walk.run(window);
    if constexpr (requires { window.store_share(0); }) window.store_share(task % walks);
  }
}

template <class T>
void convolve_as(const Problem& problem, const Pass& pass, bool after_steps, Queue& queue) {
  (problem.backward ? take_tasks<Backward<T>> : take_tasks<Forward<T>>)(problem, pass, after_steps,
                                                                        queue);
}

void run(const Problem& problem, const Pass& pass, bool after_steps, Queue& queue) {
  const FlushSubnormals flush;
  (problem.dtype == DType::kFloat64 ? convolve_as<double> : convolve_as<float>)(problem, pass,
                                                                                after_steps, queue);
}

template <class T>
void step_as(const Problem& problem, Queue& queue) {
  Step<T> worker(problem);
  const std::int64_t sequences = problem.sequences.count;
  for (std::int64_t task = 0; take(queue, task);)
    worker.run(static_cast<int>(task / sequences) * kStepBand, task % sequences);
}

void step(const Problem& problem, Queue& queue) {
  const FlushSubnormals flush;
  (problem.dtype == DType::kFloat64 ? step_as<double> : step_as<float>)(problem, queue);
}

}  // namespace

extern const Kernels kKernels{run, step};

}  // namespace linattn::cpu::conv::LINATTN_ISA
