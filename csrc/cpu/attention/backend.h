// Linear attention on the CPU. It knows nothing of torch: the caller lends it threads.
#pragma once

#include "attention/problem.h"
#include "attention/shift.h"
#include "cpu/isa.h"
#include "cpu/pair_gemm.h"
#include "cpu/threads.h"

namespace linattn::cpu::attention {

using namespace linattn::attention;

// The kernels compiled for one instruction set.
struct Kernels;
const Kernels& kernels_for(Isa isa);

// A forward or a backward call. Kernels that multiply bfloat16 pairs use `gemm`, if it is given.
void attend(const Problem& problem, const Threads& threads,
            const Kernels& kernels = kernels_for(default_isa()), const PairGemm& gemm = {});

// After a backward call with raw gates: the gradients of those, of A_log and of dt_bias.
void finish_raw_gates(const Problem& problem, const RawGateTotals& totals, const Threads& threads,
                      const Kernels& kernels = kernels_for(default_isa()));

// One of the two passes around attend(), which itself takes a bonus only in a forward call.
void run_shift(const Problem& problem, const Shift& shift, ShiftPass pass, const Threads& threads,
               const Kernels& kernels = kernels_for(default_isa()));

// The most tokens of a sequence for which step() is faster than attend().
std::int64_t most_steps(const Problem& problem);

// Runs a step's sequences that go token by token, and attend() its others; see
// attention/stepping.h.
void step(const Problem& problem, const Threads& threads,
          const Kernels& kernels = kernels_for(default_isa()));

}  // namespace linattn::cpu::attention
