// Checks one build of the linear layer's kernel, on small integers, whose sums are exact.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "cpu/linear/backend.h"
#include "cpu_backend.h"
#include "half.h"

namespace linattn::test {

inline std::vector<std::byte> stored_as(DType dtype, const std::vector<float>& numbers) {
  std::vector<std::byte> bytes(numbers.size() * size_of(dtype));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (dtype == DType::kFloat32) {
      std::memcpy(&bytes[4 * i], &numbers[i], 4);
    } else {
      const std::uint16_t half = encode_half(dtype, numbers[i]);
      std::memcpy(&bytes[2 * i], &half, 2);
    }
  }
  return bytes;
}

inline void check_linear(const cpu::linear::Kernels& kernels, DType dtype, int rows, int inputs,
                         int outputs) {
  std::mt19937 random(inputs);
  const auto draw = [&](int count) {
    std::vector<float> numbers(count);
    for (float& x : numbers) x = static_cast<float>(random() % 31) - 15;
    return numbers;
  };
  const bool has_bias = rows % 2 == 1;
  const std::vector<float> x = draw(rows * inputs);
  const std::vector<float> weight = draw(outputs * inputs);
  const std::vector<float> bias = draw(outputs);
  std::vector<float> expected;
  for (int r = 0; r < rows; ++r) {
    for (int o = 0; o < outputs; ++o) {
      float& sum = expected.emplace_back(has_bias ? bias[o] : 0);
      for (int i = 0; i < inputs; ++i) sum += x[r * inputs + i] * weight[o * inputs + i];
    }
  }
  const auto stored_x = stored_as(dtype, x);
  const auto stored_weight = stored_as(dtype, weight);
  const auto stored_bias = stored_as(dtype, bias);
  std::vector<std::byte> out(expected.size() * size_of(dtype), std::byte{0xff});
  cpu::linear::multiply({dtype, rows, inputs, outputs, stored_x.data(), stored_weight.data(),
                         has_bias ? stored_bias.data() : nullptr, out.data()},
                        {3, run_on_new_threads}, kernels);
  EXPECT_TRUE(out == stored_as(dtype, expected)) << rows << " x " << inputs << " x " << outputs;
}

inline void check_linear(const cpu::linear::Kernels& kernels) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16})
    for (const int rows : {1, 2, 3, 4, 9})
      for (const int inputs : {1, 3, 8, 17, 64, 115})
        for (const int outputs : {1, 2, 5, 64, 301})
          check_linear(kernels, dtype, rows, inputs, outputs);
}

}  // namespace linattn::test
