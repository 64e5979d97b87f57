// The entry points of one instruction set. The build compiles this file once for each.
#include "cpu/attention/kernels.h"

#include "cpu/attention/forward.h"
#include "cpu/attention/key_grad.h"
#include "cpu/attention/query_grad.h"
#include "cpu/attention/route_runner.h"
#include "cpu/attention/rules/delta.h"
#include "cpu/attention/rules/state_space.h"
#include "cpu/attention/shift.h"
#include "cpu/attention/step.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
std::unique_ptr<ChunkRule<T>> make_chunk_rule(const Problem& problem, const Plan& plan,
                                              Lookahead& ahead) {
  return with_rule(problem, [&]<class Rule>(Rule) -> std::unique_ptr<ChunkRule<T>> {
    return std::make_unique<ChunkRuleFor<T, Rule>>(problem, plan, ahead);
  });
}
template std::unique_ptr<ChunkRule<float>> make_chunk_rule(const Problem&, const Plan&, Lookahead&);
template std::unique_ptr<ChunkRule<double>> make_chunk_rule(const Problem&, const Plan&,
                                                            Lookahead&);

namespace {

template <class T>
void sweep_as(Pass pass, const Problem& problem, const Plan& plan, const Pairing& pairing,
              Queue& queue) {
  if (pass == Pass::kResiduals) {
    sweep_tasks<T, Residuals<T>>(pass, problem, plan, pairing, queue);
  } else if (pass == Pass::kSumKeys || pass == Pass::kScanKeys || pass == Pass::kOutput) {
    sweep_tasks<T, Output<T>>(pass, problem, plan, pairing, queue);
  } else if (pass == Pass::kQueryGrad) {
    sweep_tasks<T, QueryGrad<T>>(pass, problem, plan, pairing, queue);
  } else {
    sweep_tasks<T, KeyGrad<T>>(pass, problem, plan, pairing, queue);
  }
}

template <class T>
void pass_as(Pass pass, const Problem& problem, const Plan& plan, const Pairing& pairing,
             Queue& queue) {
  if constexpr (kHasPairs<T>) {
    if (problem.backward && takes_pairs(problem, pairing) && !is_scan(pass) && !only_sums(pass)) {
      // In each rule's order, both directions' sums are there by the last gradient pass.
      const Pass last = with_rule(problem, [](auto rule) { return rule.kBackwardPasses.back(); });
      if (pass == last) sweep_spans(problem, plan, pairing, queue);
      return;
    }
  }
  if (is_scan(pass) && !plan.has_transitions) {
    for (std::int64_t i = 0; take(queue, i);)
      scan<T>(problem, plan, sweep_of(pass), locate(problem, plan, i));
  } else if (pass == Pass::kDecayGrad) {
    with_decays(problem, [&]<class Rule>(Rule) {
      for (std::int64_t i = 0; take(queue, i);)
        sum_decay_grads<T, Rule>(problem, plan, locate(problem, plan, i));
    });
  } else {
    with_rule(problem, [&]<class Rule>(Rule) {
      if constexpr (Rule::kWrites == 1) {
        sweep_as<T>(pass, problem, plan, pairing, queue);
      } else {
        sweep_with_rule<T, Rule>(pass, problem, plan, pairing, queue);
      }
    });
  }
}

template <class T>
void step_as(const Problem& problem, bool starts_state, bool has_pairs, Queue& queue) {
  Step<T>(problem, starts_state, has_pairs).run(queue);
}

template <class T>
void finish_as(const Problem& problem, const RawGateTotals& totals, Queue& queue) {
  for (std::int64_t head = 0; take(queue, head);)
    RawGateGrads<T>(problem, totals, static_cast<int>(head)).run();
}

template <bool kAllowsPairs>
void run_pass(Pass pass, const Problem& problem, const Plan& plan, const PairGemm& gemm,
              Queue& queue) {
  const FlushSubnormals flush;
  const auto run = problem.dtype == DType::kFloat64 ? pass_as<double> : pass_as<float>;
  run(pass, problem, plan, {kAllowsPairs, gemm}, queue);
}

template <bool kAllowsPairs>
void run_step(const Problem& problem, bool starts_state, Queue& queue) {
  const FlushSubnormals flush;
  const auto run = problem.dtype == DType::kFloat64 ? step_as<double> : step_as<float>;
  run(problem, starts_state, kAllowsPairs, queue);
}

void run_finish(const Problem& problem, const RawGateTotals& totals, Queue& queue) {
  const FlushSubnormals flush;
  (problem.dtype == DType::kFloat64 ? finish_as<double> : finish_as<float>)(problem, totals, queue);
}

}  // namespace

extern const Kernels kKernels{run_pass<false>, run_step<false>, run_finish, shift_segments};
#if LINATTN_VECTOR_BYTES == 64
extern const Kernels kPairedKernels{run_pass<true>, run_step<true>, run_finish, shift_segments};
#endif

}  // namespace linattn::cpu::attention::LINATTN_ISA
