#include "models.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "half.h"

namespace linattn::emulator {
namespace {

constexpr std::uint32_t kTf32Bits = 0xffffe000;

using Floats = float __attribute__((vector_size(16)));
using Doubles = double __attribute__((vector_size(32)));
using Longs = std::uint64_t __attribute__((vector_size(32)));

std::uint16_t half_of(std::uint32_t pair, int which) { return pair >> (16 * which); }

float widen_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

// Tensor cores do not round their sums to nearest, and long sequences must survive the bias.
Floats add_truncated(Floats a, Floats b) {
  constexpr std::uint64_t kBeyondFloat = (std::uint64_t{1} << 29) - 1;
  const Doubles sum = __builtin_convertvector(a, Doubles) + __builtin_convertvector(b, Doubles);
  const Longs kept = reinterpret_cast<Longs>(sum) & ~kBeyondFloat;
  return __builtin_convertvector(reinterpret_cast<Doubles>(kept), Floats);
}

// A register holds kPerRegister neighbours along the inner index, and four lanes hold half a row.
// Lane 4 r + c sums the rows r and r + 8 of the columns 2 c and 2 c + 1.
template <int kPerRegister, class Read>
const char* multiply(Warp& warp, Read read) {
  constexpr int kInner = 8 * kPerRegister;
  const auto lane_of = [](int k) { return k / kPerRegister % 4; };
  const auto half_row_of = [](int k) { return k / kPerRegister / 4; };
  Floats b[kInner][4];  // for each c, in the order of a lane's sums
#pragma GCC unroll 16
  for (int k = 0; k < kInner; ++k) {
    const auto column = [&](int n) {
      return read(warp[4 * n + lane_of(k)].b[half_row_of(k)], k % kPerRegister);
    };
    for (int c = 0; c < 4; ++c) {
      const float left = column(2 * c);
      const float right = column(2 * c + 1);
      b[k][c] = Floats{left, right, left, right};
    }
  }
  for (int r = 0; r < 8; ++r) {
    Floats products[4] = {};
#pragma GCC unroll 16
    for (int k = 0; k < kInner; ++k) {
      const std::uint32_t* rows = warp[4 * r + lane_of(k)].a + 2 * half_row_of(k);
      const float upper = read(rows[0], k % kPerRegister);
      const float lower = read(rows[1], k % kPerRegister);
      for (int c = 0; c < 4; ++c) products[c] += Floats{upper, upper, lower, lower} * b[k][c];
    }
    for (int c = 0; c < 4; ++c) {
      float* sums = warp[4 * r + c].sums;
      const Floats added = add_truncated(Floats{sums[0], sums[1], sums[2], sums[3]}, products[c]);
      for (int e = 0; e < 4; ++e) sums[e] = added[e];
    }
  }
  return nullptr;
}

// Lane 8 m + r gives row r of matrix m. Lane 4 r + c takes its columns 2 c and 2 c + 1 as a[m].
template <bool kTransposed>
const char* distribute(Warp& warp) {
  std::uint32_t matrices[4][8][4];
  for (int m = 0; m < 4; ++m) {
    unsigned banks = 0;
    for (int r = 0; r < 8; ++r) {
      const Registers& giver = warp[8 * m + r];
      banks |= 1U << (giver.address / 16 % 8);
      for (int c = 0; c < 4; ++c) matrices[m][r][c] = giver.a[c];
    }
    if (banks != 0xff) return "ldmatrix has a bank conflict";
  }
#pragma GCC unroll 32
  for (int lane = 0; lane < kLanes; ++lane) {
    const int r = lane / 4;
    const int c = lane % 4;
    for (int m = 0; m < 4; ++m) {
      const auto down_column = [&](int e) -> std::uint32_t {
        return half_of(matrices[m][2 * c + e][r / 2], r % 2);
      };
      warp[lane].a[m] = kTransposed ? down_column(0) | down_column(1) << 16 : matrices[m][r][c];
    }
  }
  return nullptr;
}

// Drops the low `count` bits, rounding to nearest and ties to even.
std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

constexpr std::uint32_t kHalfNan = 0x7fff;

std::uint32_t narrow_bf16(float x) {
  return std::isnan(x) ? kHalfNan : round_off(std::bit_cast<std::uint32_t>(x), 16);
}

std::uint32_t narrow_f16(float x) {
  constexpr std::uint32_t kInfinity = 0x7c00;
  constexpr std::uint32_t kBiasDifference = (127 - 15) << 23;
  if (std::isnan(x)) return kHalfNan;
  const std::uint32_t sign = std::signbit(x) ? 0x8000 : 0;
  const float size = std::abs(x);
  if (size < 0x1p-14F) {  // a subnormal counts in 2^-24, as does the last bit of a float near 0.5
    return sign | (std::bit_cast<std::uint32_t>(size + 0.5F) - std::bit_cast<std::uint32_t>(0.5F));
  }
  const std::uint32_t rebiased = std::bit_cast<std::uint32_t>(size) - kBiasDifference;
  return sign | std::min(round_off(rebiased, 13), kInfinity);
}

float flushed(float x) { return std::isnormal(x) || std::isinf(x) ? x : 0 * x; }

const std::array<float, 1 << 16> kFloat16s = [] {
  std::array<float, 1 << 16> all{};
  for (std::size_t bits = 0; bits < all.size(); ++bits) {
    all[bits] = static_cast<float>(test::decode_half(DType::kFloat16, bits));
  }
  return all;
}();

}  // namespace

const char* model_shuffle(Warp& warp) {
  std::uint64_t before[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) before[lane] = warp[lane].shuffled;
  for (Registers& lane : warp) lane.shuffled = before[lane.source_lane & (kLanes - 1)];
  return nullptr;
}

const char* model_ballot(Warp& warp) {
  std::uint64_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= (warp[lane].shuffled & 1) << lane;
  for (Registers& lane : warp) lane.shuffled = votes;
  return nullptr;
}

const char* model_mma_bf16(Warp& warp) {
  return multiply<2>(warp, [](std::uint32_t pair, int e) { return widen_bf16(half_of(pair, e)); });
}

const char* model_mma_f16(Warp& warp) {
  return multiply<2>(warp, [](std::uint32_t pair, int e) { return kFloat16s[half_of(pair, e)]; });
}

const char* model_mma_tf32(Warp& warp) {
  return multiply<1>(
      warp, [](std::uint32_t bits, int) { return std::bit_cast<float>(bits & kTf32Bits); });
}

const char* model_load_matrices(Warp& warp) { return distribute<false>(warp); }
const char* model_load_matrices_transposed(Warp& warp) { return distribute<true>(warp); }

const char* model_transpose_matrix(Warp& warp) {
  std::uint16_t columns[8][8];
  for (int i = 0; i < 2 * kLanes; ++i) columns[i % 8][i / 8] = half_of(warp[i / 2].a[0], i % 2);
  for (int lane = 0; lane < kLanes; ++lane) {
    const std::uint16_t* pair = columns[lane / 4] + lane % 4 * 2;
    warp[lane].a[0] = pair[0] | std::uint32_t{pair[1]} << 16;
  }
  return nullptr;
}

std::uint32_t model_pack_bf16(float low, float high) {
  return narrow_bf16(low) | narrow_bf16(high) << 16;
}
std::uint32_t model_pack_f16(float low, float high) {
  return narrow_f16(low) | narrow_f16(high) << 16;
}
float model_widen_f16(std::uint16_t bits) { return kFloat16s[bits]; }

// It leaves the unspecified bits dirty, so that no kernel comes to rely on them.
std::uint32_t model_round_tf32(float x) {
  return std::bit_cast<std::uint32_t>(x) + (std::isfinite(x) ? 0x1000 : 0);
}

float model_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

float model_reciprocal(float x) { return flushed(1 / flushed(x)); }

float model_reciprocal_sqrt(float x) {
  return static_cast<float>(1 / std::sqrt(double{flushed(x)}));
}

float model_log2(float x) { return std::log2(flushed(x)); }

}  // namespace linattn::emulator
