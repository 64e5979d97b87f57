#pragma once

#include <thread>

#include "attention/plan.h"
#include "contract.h"
#include "cpu/attention/backend.h"
#include "cpu/conv/backend.h"
#include "cpu/norm/backend.h"
#include "cpu/scan/backend.h"
#include "cpu/window/backend.h"

namespace linattn::test {

inline void run_on_new_threads(int workers, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int i = 0; i < workers; ++i) threads.emplace_back(work, i);
}

inline Backend backend_of(std::string_view name, const cpu::attention::Kernels& kernels,
                          const cpu::conv::Kernels& conv_kernels,
                          const cpu::scan::Kernels& scan_kernels,
                          const cpu::window::Kernels& window_kernels,
                          const cpu::norm::Kernels& norm_kernels) {
  static constexpr cpu::Threads kThreads{3, run_on_new_threads};
  return {
      std::string(name),
      [&](const Problem& problem) { cpu::attention::attend(problem, kThreads, kernels); },
      [&](const Problem& problem) { cpu::attention::step(problem, kThreads, kernels); },
      attention::span_shares,
      [&](const Problem& problem, const attention::RawGateTotals& totals) {
        cpu::attention::finish_raw_gates(problem, totals, kThreads, kernels);
      },
      [&](const conv::Problem& problem) { cpu::conv::convolve(problem, kThreads, conv_kernels); },
      cpu::conv::share_count,
      [](const scan::Problem& problem) { return cpu::scan::plan_for(problem, kThreads.count); },
      [&](const scan::Problem& problem, const scan::Plan& plan) {
        cpu::scan::run(problem, plan, kThreads, scan_kernels);
      },
      [&](const window::Problem& problem, window::Pass pass) {
        cpu::window::run(problem, pass, kThreads, window_kernels);
      },
      [&](const window::Gather& gather) { cpu::window::run(gather, kThreads, window_kernels); },
      {[&](const norm::Problem& problem) { cpu::norm::normalize(problem, kThreads, norm_kernels); },
       cpu::norm::share_count, false}};
}

}  // namespace linattn::test
