// What the mLSTM's output is divided by, and its gradients, for every back end:
//
//   divisor = max(|denominator|, exp(-m)) + eps
//
// The numerator, the denominator and the floor are all true numbers times exp(-m), so only eps
// makes the output depend on m. m's gradient here is that dependence alone; see gates.h.
#pragma once

#include "mlstm/problem.h"
#include "mlstm/scan.h"

namespace linattn::mlstm {

// Runs one task, forward or backward, with a Team of scan.h.
template <class Team>
LINATTN_TEAM void run_divisors(const Team& team, const DivisorProblem& problem, std::int64_t task) {
  using T = typename Team::Scalar;
  const auto head = static_cast<int>(task % problem.heads);
  const std::int64_t batch = task / problem.heads / problem.runs();
  const Range tokens =
      Range{0, problem.length}.slice(task / problem.heads % problem.runs(), DivisorProblem::kRun);
  team.each(tokens.size(), [&](std::int64_t n) LINATTN_LAMBDA {
    const std::int64_t t = tokens.begin + n;
    const T denominator = team.load(problem.denominator, batch, t, head);
    const T size = magnitude(denominator);
    const T floor = team.exp(-team.load(problem.m, batch, t, head));
    if (!problem.backward) {
      const T larger = size >= floor ? size : size < floor ? floor : size + floor;  // keeps a NaN
      return team.store(problem.divisor, batch, t, head, larger + T(problem.eps));
    }
    const T grad = team.load(problem.grad.divisor, batch, t, head);
    const T signed_grad = denominator < 0 ? -grad : grad;
    team.store(problem.grad.denominator, batch, t, head, size < floor ? 0 : signed_grad);
    team.store(problem.grad.m, batch, t, head, grad * T(problem.eps));
  });
}

}  // namespace linattn::mlstm
