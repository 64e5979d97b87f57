// The passes that run along log_decay alone.
#include "attention/decay_grad.h"
#include "attention/rules.h"
#include "cuda/attention/roles.cuh"

namespace linattn::cuda::attention {
namespace {

constexpr int kThreads = 128;

// A raw decay takes too much code for more tokens at once.
struct RawDecayRule {
  template <class T>
  struct Decays : AdditiveRule::Decays<T> {
    using AdditiveRule::Decays<T>::Decays;
    [[maybe_unused]] static constexpr int kGradTokens = 2;
  };
};

// Calls visit(Rule{}) for the rule that reads this call's decays, unless they are raw.
template <class Visit>
void with_stored_decays(const Problem& problem, Visit visit) {
  with_decays(problem, [&]<class Rule>(Rule) {
    visit(std::conditional_t<std::is_same_v<Rule, AdditiveRule>, StoredDecayRule, Rule>{});
  });
}

// The total over the tokens of each segment's sum. A warp takes a channel.
template <class T, class Rule>
__global__ void __launch_bounds__(kThreads, 1) sum_decay_kernel(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  const Route route = route_of(problem, work.plan, work.pass, blockIdx.x);
  if (!route.task) return;
  for (int k = warp(); k < problem.log_decay.width; k += warp_count()) {
    const double total = total_log_decay<T, Rule>(problem, route.task, route.written, k);
    if (lane() == 0) work.plan.decays.at<T>(route.target, route.task.head)[k] = T(total);
  }
}

// A thread takes one channel of one span.
template <class T, class Rule>
LINATTN_DEVICE void sum_decay_terms(const Work& work) {
  using Sum = DecayGradSum<T, Rule>;
  const Problem& problem = work.problem;
  const Task task = locate(problem, work.plan, blockIdx.x);
  if (!task) return;
  const Sum sum(problem, task);
  const int width = problem.log_decay.width;
  for (std::int64_t i = thread_index(); i < span_count(task) * width; i += kThreads) {
    const Span span = nth_span(problem, work.plan, task, i / width);
    const int k = static_cast<int>(i % width);
    T grad = Sum::first_grad(problem, work.plan, task, span, k);
    for (std::int64_t n = 0; n * Sum::kTokens < span.tokens.size(); ++n) {
      sum.advance(span.tokens.slice(n, Sum::kTokens), k, grad);
    }
  }
}

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads, 1)
    decay_grad_kernel(const __grid_constant__ Work work) {
  const bool is_raw = std::is_same_v<Rule, StoredDecayRule> && work.problem.raw_gates.has_decay();
  is_raw ? sum_decay_terms<T, RawDecayRule>(work) : sum_decay_terms<T, Rule>(work);
}

}  // namespace

void launch_sum_decay(const Work& work, cudaStream_t stream) {
  with_stored_decays(work.problem, [&]<class Rule>(Rule) {
    launch(work.problem.dtype == DType::kFloat64 ? sum_decay_kernel<double, Rule>
                                                 : sum_decay_kernel<float, Rule>,
           {work.jobs(), kThreads}, stream, work);
  });
}

void launch_decay_grad(const Work& work, cudaStream_t stream) {
  with_stored_decays(work.problem, [&]<class Rule>(Rule) {
    launch(work.problem.dtype == DType::kFloat64 ? decay_grad_kernel<double, Rule>
                                                 : decay_grad_kernel<float, Rule>,
           {work.jobs(), kThreads}, stream, work);
  });
}

}  // namespace linattn::cuda::attention
