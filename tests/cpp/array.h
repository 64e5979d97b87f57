// A dense [batch, head, row, column] array of any dtype, for tests that have no torch.
#pragma once

#include <array>
#include <vector>

#include "base/dtype.h"
#include "base/views.h"

namespace linattn::test {

// Starts as NaN, and has not a byte to spare, so that a sanitizer sees every overrun.
class Array {
 public:
  using Shape = std::array<int, 4>;

  Array() = default;
  Array(DType dtype, Shape shape);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::size_t size() const { return bytes_.size() / size_of(dtype_); }
  bool operator==(const Array&) const = default;

  double get(std::size_t index) const;
  void set(std::size_t index, double x);
  std::vector<double> row(int batch, int head, int row) const;
  void set_row(int batch, int head, int row, const std::vector<double>& values);

  // As a Problem with this many output heads sees it.
  Rows rows(int output_heads);

 private:
  std::size_t start(int batch, int head, int row) const;

  DType dtype_ = DType::kFloat32;
  Shape shape_ = {};
  std::vector<std::byte> bytes_;
};

// Adds up neighbouring heads, so that `heads` remain.
Array sum_heads(const Array& x, int heads);

// A result is right if distance(actual, expected) <= bound_of(dtype) * norm_of(expected).
double bound_of(DType dtype);
double norm_of(const Array& x);
double distance(const Array& a, const Array& b);

}  // namespace linattn::test
