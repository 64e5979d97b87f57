// Runs tile_checks.cpp on every instruction set of this processor.
#include <gtest/gtest.h>

#include "cpu/isa.h"
#include "tile_checks.h"

namespace linattn::test {

namespace portable {
extern const TileCheck kTileChecks[];
}
namespace avx2 {
extern const TileCheck kTileChecks[];
}
namespace avx512 {
extern const TileCheck kTileChecks[];
}

namespace {

const TileCheck* checks_for([[maybe_unused]] cpu::Isa isa) {
#ifdef __x86_64__
  if (isa != cpu::Isa::kPortable)
    return isa == cpu::Isa::kAvx2 ? avx2::kTileChecks : avx512::kTileChecks;
#endif
  return portable::kTileChecks;
}

TEST(Tiles, AgreeWithScalarArithmetic) {
  for (const cpu::Isa isa : cpu::supported_isas()) {
    for (int i = 0; i < kTileCheckCount; ++i) {
      const TileCheck& check = checks_for(isa)[i];
      // The AVX-512 build has the instructions for pairs, which not every such processor can run.
      if (isa == cpu::Isa::kAvx512 && check.name == std::string_view("pairs")) continue;
      EXPECT_EQ(check.count_wrong(), 0) << check.name << " on " << name_of(isa);
    }
  }
}

}  // namespace
}  // namespace linattn::test
