#include "models.h"

#include <bit>
#include <cmath>

#include "half.h"

namespace linattn::emulator {
namespace {

constexpr std::uint32_t kTf32Bits = 0xffffe000;

std::uint16_t half_of(std::uint32_t pair, int which) { return pair >> (16 * which); }

float widen_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

// Tensor cores do not round their sums to nearest, and long sequences must survive the bias.
float truncate(double x) {
  constexpr std::uint64_t kBeyondFloat = (std::uint64_t{1} << 29) - 1;
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<std::uint64_t>(x) & ~kBeyondFloat));
}

// A register holds kPerRegister neighbours along the inner index, and four lanes hold half a row.
template <int kPerRegister, class Read>
const char* multiply(Warp& warp, Read read) {
  constexpr int kInner = 8 * kPerRegister;
  float a[16][kInner];
  float b[kInner][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int half = 0; half < 2; ++half) {
      for (int e = 0; e < kPerRegister; ++e) {
        const int k = (half * 4 + lane % 4) * kPerRegister + e;
        a[lane / 4][k] = read(warp[lane].a[2 * half], e);
        a[lane / 4 + 8][k] = read(warp[lane].a[2 * half + 1], e);
        b[k][lane / 4] = read(warp[lane].b[half], e);
      }
    }
  }
  using Quad = float __attribute__((vector_size(16), aligned(4)));
  for (int m = 0; m < 16; ++m) {
    Quad products[2] = {};
    for (int k = 0; k < kInner; ++k) {
      for (int half = 0; half < 2; ++half) {
        const float* row = b[k] + 4 * half;
        products[half] += a[m][k] * Quad{row[0], row[1], row[2], row[3]};
      }
    }
    for (int n = 0; n < 8; ++n) {
      float& sum = warp[m % 8 * 4 + n / 2].sums[m / 8 * 2 + n % 2];
      sum = truncate(double{sum} + products[n / 4][n % 4]);
    }
  }
  return nullptr;
}

const char* distribute(Warp& warp, bool transposed) {
  std::uint16_t matrices[4][8][8];
  for (int m = 0; m < 4; ++m) {
    unsigned banks = 0;
    for (int r = 0; r < 8; ++r) {
      const Registers& giver = warp[8 * m + r];
      banks |= 1U << (giver.address / 16 % 8);
      for (int c = 0; c < 8; ++c) matrices[m][r][c] = half_of(giver.a[c / 2], c % 2);
    }
    if (banks != 0xff) return "ldmatrix has a bank conflict";
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const int r = lane / 4;
    const int c = lane % 4 * 2;
    for (int m = 0; m < 4; ++m) {
      const auto at = [&](int e) -> std::uint32_t {
        return transposed ? matrices[m][c + e][r] : matrices[m][r][c + e];
      };
      warp[lane].a[m] = at(0) | at(1) << 16;
    }
  }
  return nullptr;
}

std::uint32_t pack(DType dtype, float low, float high) {
  return test::encode_half(dtype, low) | std::uint32_t{test::encode_half(dtype, high)} << 16;
}

const std::array<float, 1 << 16> kFloat16s = [] {
  std::array<float, 1 << 16> all{};
  for (std::size_t bits = 0; bits < all.size(); ++bits) {
    all[bits] = static_cast<float>(test::decode_half(DType::kFloat16, bits));
  }
  return all;
}();

}  // namespace

const char* model_shuffle(Warp& warp) {
  std::array<std::uint64_t, kLanes> before{};
  for (int lane = 0; lane < kLanes; ++lane) before[lane] = warp[lane].shuffled;
  for (Registers& lane : warp) lane.shuffled = before[lane.source_lane % kLanes];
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

const char* model_load_matrices(Warp& warp) { return distribute(warp, false); }
const char* model_load_matrices_transposed(Warp& warp) { return distribute(warp, true); }

std::uint32_t model_pack_bf16(float low, float high) { return pack(DType::kBFloat16, low, high); }
std::uint32_t model_pack_f16(float low, float high) { return pack(DType::kFloat16, low, high); }
float model_widen_f16(std::uint16_t bits) { return kFloat16s[bits]; }

// It leaves the unspecified bits dirty, so that no kernel comes to rely on them.
std::uint32_t model_round_tf32(float x) {
  return std::bit_cast<std::uint32_t>(x) + (std::isfinite(x) ? 0x1000 : 0);
}

float model_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace linattn::emulator
