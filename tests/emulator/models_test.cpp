// The models' conversions work on bits, for speed. Here they meet the formats' definitions.
#include "models.h"

#include <gtest/gtest.h>

#include <bit>

#include "half.h"

namespace linattn::emulator {
namespace {

// Every sign, exponent and leading 11 bits of the fraction, so every tie, with its neighbours.
TEST(Models, PackingRoundsToNearestEven) {
  for (std::uint32_t leading = 0; leading < 1U << 20; ++leading) {
    for (const std::uint32_t rest : {0x000U, 0x001U, 0xfffU}) {
      const auto x = std::bit_cast<float>(leading << 12 | rest);
      const auto pair = [&](DType dtype) {
        return test::encode_half(dtype, x) | std::uint32_t{test::encode_half(dtype, -x)} << 16;
      };
      ASSERT_EQ(model_pack_bf16(x, -x), pair(DType::kBFloat16)) << x;
      ASSERT_EQ(model_pack_f16(x, -x), pair(DType::kFloat16)) << x;
    }
  }
}

}  // namespace
}  // namespace linattn::emulator
