#include "cpu/attention/backend.h"
#include "ops/attention/adapter.h"
#include "ops/attention/call.h"
#include "ops/attention/operator.h"
#include "ops/attention/pair_gemm.h"
#include "ops/check.h"
#include "ops/views.h"

namespace linattn::ops::attention {
namespace {

// Refuses a packed sequence that ends within a token's positions.
void refuse_partial_tokens(const AttentionCall& call) {
  if (call.rank == 1 || !call.cu_seqlens.defined()) return;
  const Integers offsets = view_integers(call.cu_seqlens);
  for (std::int64_t n = 0; n < call.cu_seqlens.size(0); ++n) {
    LINATTN_REQUIRE(offsets[n] % call.rank == 0, "cu_seqlens must be multiples of the rank, ",
                    call.rank, ", got ", offsets[n]);
  }
}

}  // namespace

void run(Call& call, const Cpu& device) {
  refuse_partial_tokens(static_cast<const AttentionCall&>(call));
  const auto attend = [&](const Problem& problem, std::byte* /*workspace*/) {
    cpu::attention::attend(problem, device.threads, cpu::attention::kernels_for(cpu::default_isa()),
                           torch_pair_gemm());
  };
  const auto step = [&](const Problem& problem) { cpu::attention::step(problem, device.threads); };
  const auto finish = [&](const Problem& problem, const RawGateTotals& totals,
                          std::byte* /*workspace*/) {
    cpu::attention::finish_raw_gates(problem, totals, device.threads);
  };
  const auto run_shift = [&](const Problem& problem, const Shift& shift, ShiftPass pass) {
    cpu::attention::run_shift(problem, shift, pass, device.threads);
  };
  run_on({.attend = attend,
          .step = step,
          .most_steps = cpu::attention::most_steps,
          .finish_raw_gates = finish,
          .run_shift = run_shift,
          .takes_bonus_forward = true},
         call);
}

}  // namespace linattn::ops::attention
