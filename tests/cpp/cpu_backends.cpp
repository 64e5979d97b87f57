// Puts every instruction set of this processor under the contract.
#include <gtest/gtest.h>

#include "cpu_backend.h"
#include "linear_check.h"

namespace linattn::test {
namespace {

TEST(Isa, TheCapIsAnUpperLimit) {
  EXPECT_EQ(cpu::choose_isa("portable"), cpu::Isa::kPortable);
  EXPECT_EQ(cpu::choose_isa(""), cpu::supported_isas().back());
  EXPECT_EQ(cpu::choose_isa("avx512_bf16"), cpu::supported_isas().back());
  EXPECT_THROW(cpu::choose_isa("AVX"), std::invalid_argument);
}

TEST(Isa, EachNeedsEveryExtensionThatItsBuildMayUse) {
  // In the order in which the instruction sets add them.
  const std::vector<std::string_view> all{
      "sse3", "ssse3", "sse4.1",  "sse4.2",   "popcnt",   "avx",      "avx2",
      "fma",  "f16c",  "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"};
  EXPECT_EQ(cpu::supported_isas(all).back(), cpu::Isa::kAvx512Bf16);
  for (const std::string_view missing : all) {
    std::vector<std::string_view> others = all;
    std::erase(others, missing);
    cpu::Isa widest = missing.starts_with("avx512") ? cpu::Isa::kAvx2 : cpu::Isa::kPortable;
    if (missing == "avx512bf16") widest = cpu::Isa::kAvx512;
    EXPECT_EQ(cpu::supported_isas(others).back(), widest) << "without " << missing;
  }
}

TEST(Linear, MultipliesAnySizesOnEachInstructionSet) {
  for (const cpu::Isa isa : cpu::supported_isas()) {
    SCOPED_TRACE(name_of(isa));
    check_linear(cpu::linear::kernels_for(isa));
  }
}

}  // namespace

std::vector<Backend> backends() {
  std::vector<Backend> all;
  for (const cpu::Isa isa : cpu::supported_isas()) {
    all.push_back(backend_of(name_of(isa), cpu::attention::kernels_for(isa),
                             cpu::conv::kernels_for(isa), cpu::scan::kernels_for(isa),
                             cpu::window::kernels_for(isa), cpu::norm::kernels_for(isa)));
  }
  return all;
}

}  // namespace linattn::test
