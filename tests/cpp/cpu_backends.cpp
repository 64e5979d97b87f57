// Puts every instruction set of this processor under the contract.
#include <gtest/gtest.h>

#include <algorithm>

#include "cpu_backend.h"

namespace linattn::test {
namespace {

TEST(Isa, TheCapIsAnUpperLimit) {
  EXPECT_EQ(cpu::choose_isa("portable").name, "portable");
  EXPECT_EQ(cpu::choose_isa("").name, cpu::supported_isas().back().name);
  EXPECT_EQ(cpu::choose_isa("avx512_bf16").name, cpu::supported_isas().back().name);
  EXPECT_THROW(cpu::choose_isa("AVX"), std::invalid_argument);
}

}  // namespace

std::vector<Backend> backends() {
  std::vector<Backend> all;
  std::ranges::transform(cpu::supported_isas(), std::back_inserter(all), backend_of);
  return all;
}

}  // namespace linattn::test
