// Puts every instruction set of this processor under the contract.
#include <gtest/gtest.h>

#include "cpu_backend.h"

namespace linattn::test {
namespace {

TEST(Isa, TheCapIsAnUpperLimit) {
  EXPECT_EQ(cpu::choose_isa("portable"), cpu::Isa::kPortable);
  EXPECT_EQ(cpu::choose_isa(""), cpu::supported_isas().back());
  EXPECT_EQ(cpu::choose_isa("avx512_bf16"), cpu::supported_isas().back());
  EXPECT_THROW(cpu::choose_isa("AVX"), std::invalid_argument);
}

}  // namespace

std::vector<Backend> backends() {
  std::vector<Backend> all;
  for (const cpu::Isa isa : cpu::supported_isas()) {
    all.push_back(backend_of(name_of(isa), cpu::attention::kernels_for(isa),
                             cpu::conv::kernels_for(isa), cpu::scan::kernels_for(isa),
                             cpu::window::kernels_for(isa)));
  }
  return all;
}

}  // namespace linattn::test
