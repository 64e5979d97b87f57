#include "tile_checks.h"

#include "cpu/tiles/exp.h"
#include "cpu/tiles/pairs.h"
#include "cpu/tiles/product.h"
#include "half.h"

namespace linattn::test::LINATTN_ISA {
namespace {

using namespace cpu;
using namespace cpu::LINATTN_ISA;

// Small integers, so that every sum of their products is exact in any order.
template <class T>
void fill(Matrix<T>& matrix, int seed) {
  for (int r = 0; r < matrix.rows; ++r) {
    for (int c = 0; c < matrix.width; ++c)
      matrix[r][c] = T((r * r * seed + c * 7 + r * c) % 11 - 5);
  }
}

// The sizes take every shape of tile and band.
template <class T>
int products() {
  int wrong = 0;
  for (int size = 16; size <= 112; size += 16) {
    Matrix<T> left(size, 32);
    Matrix<T> right(32, 128 - size);
    Matrix<T> result(size, right.width);
    fill(left, 3);
    fill(right, 5);
    Lookahead ahead;
    for_each_tile<T>(size, result.columns, [&](auto tile) {
      tile.add_product(View<T>(left), right, 32, ahead);
      tile.add_product(View<T>(left), right, 3, 8);
      tile.store_to(result, [&](Vec<T> sum, int r, int c) { return sum + load(result[r] + c); });
    });
    for (int r = 0; r < size; ++r) {
      for (int c = 0; c < result.width; ++c) {
        T sum = 0;
        for (int i = 0; i < 32; ++i) sum += left(r, i) * right(i, c) * (i >= 3 && i < 8 ? 2 : 1);
        wrong += result(r, c) != sum;
      }
    }
  }
  return wrong;
}

template <class T>
int transposes_and_dots() {
  TokenRows<T> a(37);
  TokenRows<T> b(37);
  TokenColumns<T> columns(37);
  fill(a, 3);
  fill(b, 4);
  columns.transpose_from(a);
  T dots[kChunk];
  dot_rows<T>(a, b, a.columns, dots);
  int wrong = 0;
  for (int r = 0; r < kChunk; ++r) {
    T sum = 0;
    for (int c = 0; c < a.columns; ++c) {
      wrong += columns(c, r) != a(r, c);
      sum += a(r, c) * b(r, c);
    }
    wrong += (dots[r] != sum) + (dot(a[r], b[r], 37) != sum);
  }
  return wrong;
}

template <class T>
int exponentials() {
  constexpr double kFourUlp = sizeof(T) == 4 ? 0x1p-21 : 0x1p-50;
  int wrong = 0;
  for (int i = -8000; i <= 8000; ++i) {
    const T x = T(i) / (sizeof(T) == 4 ? 93 : 12);
    wrong +=
        !(__builtin_fabs(exp_of<T>(splat(x))[kLanes<T> - 1] / __builtin_exp(x) - 1) < kFourUlp);
  }
  wrong += exp_of<T>(splat(T(-__builtin_inf())))[0] != 0;
  wrong += exp_of<T>(splat(T(1e30)))[0] != T(__builtin_inf());
  return wrong + !__builtin_isnan(exp_of<T>(splat(T(__builtin_nan(""))))[0]);
}

// Every number of the format is read as it is, and written back the same.
template <class Half, DType kDType>
int halves() {
  int wrong = 0;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const auto expected = static_cast<float>(decode_half(kDType, bits));
    Half stored{static_cast<std::uint16_t>(bits)};
    const Vec<float> loaded = load_some<float>(&stored, 1);
    store_some<float>(&stored, loaded, 1);
    if (__builtin_isnan(expected)) {
      wrong += !__builtin_isnan(loaded[0]) + !__builtin_isnan(decode_half(kDType, stored.bits));
    } else {
      wrong += (loaded[0] != expected) + (stored.bits != bits);
    }
  }
  return wrong;
}

// A row that ends inside a vector is padded with zeros, and nothing past its end is written.
int row_ends() {
  int wrong = 0;
  for (int width = 1; width <= 2 * kLanes<float>; ++width) {
    float row[2 * kLanes<float> + 1];
    float padded_row[2 * kLanes<float>];
    for (float& x : row) x = 7;
    read_row(row, width, padded_row, [](Vec<float> x, int) { return x + 1; });
    write_row<float>(row, width, [&](int c) { return load(padded_row + c); });
    for (int c = 0; c < round_up(width, kLanes<float>); ++c)
      wrong += padded_row[c] != (c < width ? 8.0F : 0.0F);
    wrong += (row[width - 1] != 8) + (row[width] != 7);
  }
  return wrong;
}

int pairs() {
  const Vec<float> low = lane_numbers<float>();
  Vec<float> sum = splat(1.0F);
  PairProduct::add(sum, pair_lanes(low, low + 2), pair_lanes(splat(3.0F), splat(5.0F))[0]);
  int wrong = 0;
  for (int i = 0; i < kLanes<float>; ++i) wrong += sum[i] != float(1 + 3 * i + 5 * (i + 2));
  return wrong;
}

// However many tensors are added, the first ones' lines come once each, in order, and then no more.
int lookahead() {
  constexpr int kLines = kChunk * Lookahead::kMaxTensors;
  static constexpr std::byte kMemory[3 * kLines * kCacheLine] = {};
  Lookahead ahead;
  for (int line = 0; line < 3 * kLines; line += kChunk)
    ahead.add(kMemory + line * kCacheLine, kCacheLine, kCacheLine);
  int wrong = 0;
  for (int line = 0; line < kLines; line += Lookahead::kRunLines) {
    const Lookahead::Run run = ahead.next();
    wrong += (run.line != kMemory + line * kCacheLine) + (run.stride != kCacheLine);
  }
  return wrong + (ahead.next().stride != 0);
}

}  // namespace

extern const TileCheck kTileChecks[kTileCheckCount] = {
    {"float32 products", products<float>},
    {"float64 products", products<double>},
    {"float32 transposes and dots", transposes_and_dots<float>},
    {"float64 transposes and dots", transposes_and_dots<double>},
    {"float32 exp", exponentials<float>},
    {"float64 exp", exponentials<double>},
    {"bfloat16", halves<BFloat16, DType::kBFloat16>},
    {"float16", halves<Float16, DType::kFloat16>},
    {"row ends", row_ends},
    {"pairs", pairs},
    {"lookahead", lookahead}};

}  // namespace linattn::test::LINATTN_ISA
