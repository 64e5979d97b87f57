#include "array.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace linattn::test {
namespace {

struct Format {
  int mantissa_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << mantissa_bits; }
};

Format format_of(DType dtype) { return dtype == DType::kFloat16 ? Format{10, 15} : Format{7, 127}; }

template <class T>
T read(const std::byte* from) {
  T x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class T>
void write(std::byte* to, T x) {
  std::memcpy(to, &x, sizeof x);
}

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

Array::Array(DType dtype, Shape shape)
    : dtype_(dtype),
      shape_(shape),
      bytes_(start(shape[0], 0, 0) * size_of(dtype), std::byte{0xff}) {}

double Array::get(std::size_t index) const {
  const std::byte* from = &bytes_[index * size_of(dtype_)];
  if (dtype_ == DType::kFloat64) return read<double>(from);
  if (dtype_ == DType::kFloat32) return read<float>(from);
  return decode_half(dtype_, read<std::uint16_t>(from));
}

void Array::set(std::size_t index, double x) {
  std::byte* to = &bytes_[index * size_of(dtype_)];
  if (dtype_ == DType::kFloat64) {
    write(to, x);
  } else if (dtype_ == DType::kFloat32) {
    write(to, static_cast<float>(x));
  } else {
    write(to, encode_half(dtype_, x));
  }
}

std::vector<double> Array::row(int batch, int head, int row) const {
  std::vector<double> values(shape_[3]);
  for (int c = 0; c < shape_[3]; ++c) values[c] = get(start(batch, head, row) + c);
  return values;
}

void Array::set_row(int batch, int head, int row, const std::vector<double>& values) {
  for (int c = 0; c < shape_[3]; ++c) set(start(batch, head, row) + c, values[c]);
}

Rows Array::rows(int output_heads) {
  if (bytes_.empty()) return {nullptr, 0, 0, 0, output_heads / std::max(1, shape_[1])};
  const std::int64_t row = std::int64_t{shape_[3]} * size_of(dtype_);
  return {bytes_.data(), row * shape_[2] * shape_[1], row * shape_[2], row,
          output_heads / shape_[1]};
}

std::size_t Array::start(int batch, int head, int row) const {
  return ((std::size_t{1} * batch * shape_[1] + head) * shape_[2] + row) * shape_[3];
}

}  // namespace linattn::test
