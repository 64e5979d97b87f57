#pragma once

#include <thread>

#include "contract.h"
#include "cpu/cpu.h"

namespace linattn::test {

inline void run_on_new_threads(int workers, const std::function<void()>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int i = 0; i < workers; ++i) threads.emplace_back(work);
}

inline Backend backend_of(const cpu::Isa& isa) {
  static constexpr cpu::Threads kThreads{3, run_on_new_threads};
  return {std::string(isa.name),
          [=](const Problem& problem) { cpu::attend(problem, kThreads, isa); },
          [=](const Problem& problem) { cpu::step(problem, kThreads, isa); }};
}

}  // namespace linattn::test
