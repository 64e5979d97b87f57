// Each function of cuda/tiles/ptx.cuh on a GPU against its model. Built for the emulator, it
// rehearses this program and checks the emulator's plumbing. It needs no test framework.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <random>

#include "base/portability.h"
#include "cuda/tiles/warp.cuh"
#include "models.h"
#include "on_device.h"

namespace linattn::cuda {
namespace {

using emulator::Registers;
using emulator::Warp;

enum class Probe : std::uint8_t {
  kMmaBf16,
  kMmaBf16K8,
  kMmaF16,
  kMmaTf32,
  kLoad,
  kLoadTransposed,
  kTranspose,
  kShuffle,
  kNeighbours,
  kVotes,
  kScalars
};

// Rows reach ldmatrix through cp.async, which gives every fifth lane zeros.
__global__ void probe_kernel(Probe probe, Registers* warp, const std::uint32_t* rows) {
  Registers r = warp[lane()];
  std::byte* row = ptx::shared_memory() + 16 * lane();
  ptx::copy_async(row, rows + 4 * lane(), lane() % 5 != 0);
  ptx::commit_copies();
  ptx::commit_copies();
  ptx::wait_for_copies<1>();
  __syncthreads();
  if (probe == Probe::kMmaBf16) ptx::mma_bf16(r.sums, r.a, r.b[0], r.b[1]);
  if (probe == Probe::kMmaBf16K8) ptx::mma_bf16_k8(r.sums, r.a[0], r.a[1], r.b[0]);
  if (probe == Probe::kMmaF16) ptx::mma_f16(r.sums, r.a, r.b[0], r.b[1]);
  if (probe == Probe::kMmaTf32) ptx::mma_tf32(r.sums, r.a, r.b[0], r.b[1]);
  if (probe == Probe::kLoad) ptx::load_matrices(r.a, row);
  if (probe == Probe::kLoadTransposed) ptx::load_matrices_transposed(r.a, row);
  if (probe == Probe::kTranspose) r.a[0] = ptx::transpose_matrix(r.a[0]);
  if (probe == Probe::kShuffle) r.shuffled = __shfl_sync(~0U, r.shuffled, r.source_lane);
  if (probe == Probe::kNeighbours) {
    r.a[0] = __shfl_up_sync(~0U, r.b[0], 3);
    r.a[1] = __shfl_down_sync(~0U, r.b[0], 3);
    r.a[2] = __shfl_up_sync(~0U, r.b[0], 3, 8);
    r.a[3] = __shfl_down_sync(~0U, r.b[0], 3, 8);
  }
  if (probe == Probe::kVotes) {
    r.a[0] = __ballot_sync(~0U, r.source_lane % 2);
    r.a[1] = __any_sync(~0U, r.source_lane == 0) != 0;
    r.a[2] = __all_sync(~0U, r.source_lane) != 0;
  }
  if (probe == Probe::kScalars) {
    r.a[0] = ptx::pack_bf16(r.sums[0], r.sums[1]);
    r.a[1] = ptx::pack_f16(r.sums[0], r.sums[1]);
    r.a[2] = ptx::round_tf32(r.sums[0]) >> 13;
    r.a[3] = __float_as_uint(ptx::widen_f16(r.a[1] & 0xffff));
  }
  warp[lane()] = r;
}

const char* model_neighbours(Warp& warp) {
  for (int lane = 0; lane < kWarp; ++lane) {
    warp[lane].a[0] = warp[lane >= 3 ? lane - 3 : lane].b[0];
    warp[lane].a[1] = warp[lane < 29 ? lane + 3 : lane].b[0];
    warp[lane].a[2] = warp[lane % 8 >= 3 ? lane - 3 : lane].b[0];
    warp[lane].a[3] = warp[lane % 8 < 5 ? lane + 3 : lane].b[0];
  }
  return nullptr;
}

const char* model_votes(Warp& warp) {
  std::uint32_t odd = 0;
  for (int lane = 0; lane < kWarp; ++lane) odd |= (warp[lane].source_lane & 1U) << lane;
  const bool has_zero = std::ranges::count(warp, 0, &Registers::source_lane) > 0;
  for (Registers& r : warp) {
    r.a[0] = odd;
    r.a[1] = has_zero;
    r.a[2] = !has_zero;
  }
  return nullptr;
}

const char* model_scalars(Warp& warp) {
  for (Registers& r : warp) {
    r.a[0] = emulator::model_pack_bf16(r.sums[0], r.sums[1]);
    r.a[1] = emulator::model_pack_f16(r.sums[0], r.sums[1]);
    r.a[2] = emulator::model_round_tf32(r.sums[0]) >> 13;
    const float widened = emulator::model_widen_f16(r.a[1] & 0xffff);
    std::memcpy(&r.a[3], &widened, sizeof widened);
  }
  return nullptr;
}

struct Memory {
  alignas(16) std::uint32_t rows[kWarp][4];
  Warp warp;
};

Warp run(Probe probe, Memory& memory) {
  on_device(memory, [&](Memory* device) {
    launch(probe_kernel, {1, kWarp, 16 * kWarp}, nullptr, probe, device->warp.data(),
           device->rows[0]);
  });
  return memory.warp;
}

Memory random_operands(Probe probe, std::mt19937& random) {
  const auto number = [&] { return std::normal_distribution<float>()(random); };
  const auto operand = [&] {
    if (probe == Probe::kMmaTf32) return emulator::model_round_tf32(number());
    return (probe == Probe::kMmaF16 ? emulator::model_pack_f16 : emulator::model_pack_bf16)(
        number(), number());
  };
  Memory memory{};
  for (int lane = 0; lane < kWarp; ++lane) {
    Registers& r = memory.warp[lane];
    for (int i = 0; i < 4; ++i) {
      memory.rows[lane][i] = operand();
      r.a[i] = lane % 5 != 0 ? memory.rows[lane][i] : 0;
      r.b[i / 2] = operand();
      r.sums[i] = number();
    }
    if (probe == Probe::kMmaBf16K8) r.b[1] = 0;
    if (probe == Probe::kScalars)
      r.sums[0] = std::ldexp(r.sums[0], lane * 3 / 2 - 28);  // past float16 on both sides
    r.shuffled = random();
    r.source_lane = static_cast<int>(random() % kWarp);
    r.address = std::uintptr_t{16} * lane;
  }
  return memory;
}

bool same(const Registers& actual, const Registers& expected) {
  for (int i = 0; i < 4; ++i) {
    if (actual.a[i] != expected.a[i] || !(std::abs(actual.sums[i] - expected.sums[i]) < 2e-5F))
      return false;
  }
  return actual.shuffled == expected.shuffled;
}

int report(const char* name, int failures) {
  std::printf("%-28s %s\n", name, failures == 0 ? "matches its model" : "DIFFERS from its model");
  return failures;
}

int count_failures(const char* name, Probe probe, emulator::Model model) {
  std::mt19937 random(0);
  int failures = 0;
  for (int round = 0; round < 50; ++round) {
    Memory memory = random_operands(probe, random);
    Warp expected = memory.warp;
    failures += model(expected) != nullptr;
    const Warp actual = run(probe, memory);
    for (int lane = 0; lane < kWarp; ++lane) failures += !same(actual[lane], expected[lane]);
  }
  return report(name, failures);
}

struct Approximations {
  static constexpr int kCount = 1024;
  float x[kCount];
  float exp2[kCount];
  float reciprocal[kCount];
  float reciprocal_sqrt[kCount];
  float log2[kCount];
};

__global__ void approximate_kernel(Approximations* all) {
  const int i = thread_index();
  all->exp2[i] = ptx::exp2(all->x[i]);
  all->reciprocal[i] = ptx::reciprocal(all->x[i]);
  all->reciprocal_sqrt[i] = ptx::reciprocal_sqrt(all->x[i]);
  all->log2[i] = ptx::log2(all->x[i]);
}

// A zero, an infinity or a NaN must be met exactly.
bool is_within(int ulps, float actual, float expected) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (!std::isnormal(expected)) return actual == expected;
  const auto bits = [](float x) { return std::int64_t{std::bit_cast<std::uint32_t>(x)}; };
  return std::abs(bits(actual) - bits(expected)) <= ulps;
}

// The kernels rely on the special values: a gate of 0 must keep every bit of a state, and a gate or
// a score of -inf must leave nothing.
int count_approximation_failures() {
  constexpr float kSpecials[] = {0.0F,
                                 -0.0F,
                                 -kInfinity<float>,
                                 kInfinity<float>,
                                 -130.0F,
                                 130.0F,
                                 1e-40F,
                                 2e38F,
                                 std::numeric_limits<float>::quiet_NaN()};
  std::mt19937 random(0);
  Approximations all{};
  for (int i = 0; i < Approximations::kCount; ++i)
    all.x[i] = std::ldexp(std::uniform_real_distribution<float>(-120, 120)(random), -(i % 24));
  std::ranges::copy(kSpecials, all.x);
  on_device(all, [](Approximations* device) {
    launch(approximate_kernel, {1, Approximations::kCount}, nullptr, device);
  });
  int failures = 0;
  for (int i = 0; i < Approximations::kCount; ++i) {
    const float x = all.x[i];
    // PTX's 2 ulp, and 1 because the host's exp2 need not be correctly rounded.
    failures += !is_within(x == 0 ? 0 : 3, all.exp2[i], emulator::model_exp2(x));
    failures += !is_within(1, all.reciprocal[i], emulator::model_reciprocal(x));
    failures += !is_within(2, all.reciprocal_sqrt[i], emulator::model_reciprocal_sqrt(x));
    const float log2 = emulator::model_log2(x);
    failures += x > 0.5F && x < 2 ? !(std::abs(all.log2[i] - log2) <= 0x1.4p-22F)
                                  : !is_within(5, all.log2[i], log2);
  }
  return report("ex2, rcp, rsqrt, lg2", failures);
}

struct Handed {
  static constexpr int kRounds = 100;
  int numbers[kRounds][kWarp];
};

// The first warp hands numbers to the second through one buffer, and each lane takes its mirror's.
__global__ void hand_over_kernel(Handed* handed) {
  constexpr int kFull = 1;
  constexpr int kEmpty = 2;
  auto* buffer = reinterpret_cast<int*>(ptx::shared_memory());
  for (int round = 0; round < Handed::kRounds; ++round) {
    if (warp() == 0) {
      ptx::wait_at_nth_barrier<1, 2 * kWarp>(kEmpty - 1);
      buffer[lane()] = round * kWarp + lane();
      ptx::arrive_at_nth_barrier<1, 2 * kWarp>(kFull - 1);
    } else {
      ptx::arrive_at_barrier<kEmpty, 2 * kWarp>();
      ptx::wait_at_barrier<kFull, 2 * kWarp>();
      buffer[lane()] += 1;
      __syncwarp();
      handed->numbers[round][lane()] = buffer[kWarp - 1 - lane()];
    }
  }
}

int count_hand_over_failures() {
  Handed handed{};
  on_device(handed, [](Handed* device) {
    launch(hand_over_kernel, {1, 2 * kWarp, sizeof(int) * kWarp}, nullptr, device);
  });
  int failures = 0;
  for (int i = 0; i < Handed::kRounds * kWarp; ++i)
    failures += handed.numbers[i / kWarp][i % kWarp] != (i ^ (kWarp - 1)) + 1;
  return report("bar.sync, bar.arrive", failures);
}

}  // namespace
}  // namespace linattn::cuda

int main() try {
  using namespace linattn::cuda;
  using namespace linattn::emulator;
  int failures = count_failures("mma.sync bf16", Probe::kMmaBf16, model_mma_bf16);
  failures += count_failures("mma.sync bf16, k8", Probe::kMmaBf16K8, model_mma_bf16);
  failures += count_failures("mma.sync f16", Probe::kMmaF16, model_mma_f16);
  failures += count_failures("mma.sync tf32", Probe::kMmaTf32, model_mma_tf32);
  failures += count_failures("cp.async, ldmatrix", Probe::kLoad, model_load_matrices);
  failures += count_failures("cp.async, ldmatrix.trans", Probe::kLoadTransposed,
                             model_load_matrices_transposed);
  failures += count_failures("movmatrix", Probe::kTranspose, model_transpose_matrix);
  failures += count_failures("shfl", Probe::kShuffle, model_shuffle);
  failures += count_failures("shfl.up, shfl.down", Probe::kNeighbours, model_neighbours);
  failures += count_failures("vote", Probe::kVotes, model_votes);
  failures += count_failures("cvt", Probe::kScalars, model_scalars);
  failures += count_approximation_failures();
  failures += count_hand_over_failures();
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
