// Puts every instruction set of this processor under the contract.
#include <gtest/gtest.h>

#include <thread>

#include "contract.h"
#include "cpu/cpu.h"

namespace linattn::cpu::wide {
// AVX-512's vector width and tile shapes in baseline instructions, so that any machine tests them.
extern const Kernels kKernels;
}  // namespace linattn::cpu::wide

namespace linattn::test {
namespace {

void run_on_new_threads(int workers, const std::function<void()>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int i = 0; i < workers; ++i) threads.emplace_back(work);
}

TEST(Isa, TheCapIsAnUpperLimit) {
  EXPECT_EQ(cpu::choose_isa("portable").name, "portable");
  EXPECT_EQ(cpu::choose_isa("").name, cpu::supported_isas().back().name);
  EXPECT_EQ(cpu::choose_isa("avx512").name, cpu::supported_isas().back().name);
  EXPECT_THROW(cpu::choose_isa("AVX"), std::invalid_argument);
}

}  // namespace

std::vector<Backend> backends() {
  static constexpr cpu::Threads kThreads{3, run_on_new_threads};
  std::vector<cpu::Isa> isas = cpu::supported_isas();
  isas.push_back({"wide", &cpu::wide::kKernels});
  std::vector<Backend> all;
  all.reserve(isas.size());
  for (const cpu::Isa& isa : isas) {
    all.push_back({std::string(isa.name),
                   [=](const Problem& problem) { cpu::attend(problem, kThreads, isa); },
                   [=](const Problem& problem) { cpu::step(problem, kThreads, isa); }});
  }
  return all;
}

}  // namespace linattn::test
