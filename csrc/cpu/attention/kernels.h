// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "attention/plan.h"
#include "attention/shift.h"
#include "cpu/pair_gemm.h"
#include "cpu/queue.h"

namespace linattn::cpu::attention {

using namespace linattn::attention;

// The states in one task of Kernels::step. Taking a task waits for all earlier stores, which would
// cost one token of a small state a tenth of its time.
LINATTN_INLINE int states_per_task(const Problem& problem) {
  constexpr int kLargeState = 128 * 128;
  if (problem.key_length > 1) return 1;
  return clamped(kLargeState / greater(problem.key_dim * problem.value_dim, 1), 1, 4);
}

// Each function is one worker: it takes tasks until none is left.
struct Kernels {
  void (*pass)(Pass pass, const Problem& problem, const Plan& plan, const PairGemm& gemm,
               Queue& queue);
  void (*step)(const Problem& problem, bool starts_state, Queue& queue);
  void (*finish_raw_gates)(const Problem& problem, const RawGateTotals& totals, Queue& queue);
  void (*shift)(ShiftPass pass, const Problem& problem, const Shift& shift, Queue& queue);
};

}  // namespace linattn::cpu::attention
