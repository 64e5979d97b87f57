#include "half.h"

#include <algorithm>
#include <cmath>

namespace linattn::test {
namespace {

struct Format {
  int mantissa_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << mantissa_bits; }
};

Format format_of(DType dtype) { return dtype == DType::kFloat16 ? Format{10, 15} : Format{7, 127}; }

}  // namespace

std::uint16_t encode_half(DType dtype, double x) {
  if (std::isnan(x)) return 0x7fff;
  const Format format = format_of(dtype);
  const int exponent = std::clamp(std::ilogb(x), 1 - format.bias, format.bias);
  const double steps = std::nearbyint(std::ldexp(std::abs(x), format.mantissa_bits - exponent));
  const double size = steps + ((exponent + format.bias - 1) << format.mantissa_bits);
  return static_cast<int>(std::min<double>(size, format.infinity())) |
         (std::signbit(x) ? 0x8000 : 0);
}

double decode_half(DType dtype, std::uint16_t bits) {
  const Format format = format_of(dtype);
  const int size = bits & 0x7fff;
  if (size > format.infinity()) return NAN;
  const int field = std::max(1, size >> format.mantissa_bits);
  const int steps = size - ((field - 1) << format.mantissa_bits);
  const double x = size == format.infinity()
                       ? INFINITY
                       : std::ldexp(steps, field - format.bias - format.mantissa_bits);
  return size == bits ? x : -x;
}

}  // namespace linattn::test
