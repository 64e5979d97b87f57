#include "array.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "half.h"

namespace linattn::test {
namespace {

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

Array sum_heads(const Array& x, int heads) {
  const auto [batch, given, rows, columns] = x.shape();
  if (heads == given) return x;
  Array sums(x.dtype(), {batch, heads, rows, columns});
  const std::size_t matrix = std::size_t{1} * rows * columns;
  const int group = given / heads;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    double sum = 0;
    for (int n = 0; n < group; ++n) sum += x.get((i / matrix * group + n) * matrix + i % matrix);
    sums.set(i, sum);
  }
  return sums;
}

double bound_of(DType dtype) {
  if (dtype == DType::kFloat64) return 1e-10;
  if (dtype == DType::kFloat32) return 1e-5;
  return dtype == DType::kFloat16 ? 3e-3 : 1e-2;
}

double norm_of(const Array& x) {
  double sum = 0;
  for (std::size_t i = 0; i < x.size(); ++i) sum += std::pow(x.get(i), 2);
  return std::sqrt(sum);
}

double distance(const Array& a, const Array& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += std::pow(a.get(i) - b.get(i), 2);
  return std::sqrt(sum);
}

}  // namespace linattn::test
