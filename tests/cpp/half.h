// float16 and bfloat16 by their definitions. Shares no code with the kernels.
#pragma once

#include "base/dtype.h"

namespace linattn::test {

// Rounds to nearest, ties to even.
std::uint16_t encode_half(DType dtype, double x);
double decode_half(DType dtype, std::uint16_t bits);

}  // namespace linattn::test
