// Each function of cuda/tiles/ptx.cuh on a GPU against its model. Built for the emulator, it
// rehearses this program and checks the emulator's plumbing. It needs no test framework.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "cuda/tiles/warp.cuh"
#include "models.h"
#include "on_device.h"

namespace linattn::cuda {
namespace {

using emulator::Registers;
using emulator::Warp;

enum class Probe : std::uint8_t {
  kMmaBf16,
  kMmaF16,
  kMmaTf32,
  kLoad,
  kLoadTransposed,
  kTranspose,
  kShuffle,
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
  if (probe == Probe::kMmaF16) ptx::mma_f16(r.sums, r.a, r.b[0], r.b[1]);
  if (probe == Probe::kMmaTf32) ptx::mma_tf32(r.sums, r.a, r.b[0], r.b[1]);
  if (probe == Probe::kLoad) ptx::load_matrices(r.a, row);
  if (probe == Probe::kLoadTransposed) ptx::load_matrices_transposed(r.a, row);
  if (probe == Probe::kTranspose) r.a[0] = ptx::transpose_matrix(r.a[0]);
  if (probe == Probe::kShuffle) r.shuffled = __shfl_sync(~0U, r.shuffled, r.source_lane);
  if (probe == Probe::kScalars) {
    r.a[0] = ptx::pack_bf16(r.sums[0], r.sums[1]);
    r.a[1] = ptx::pack_f16(r.sums[0], r.sums[1]);
    r.a[2] = ptx::round_tf32(r.sums[0]) >> 13;
    r.a[3] = __float_as_uint(ptx::widen_f16(r.a[1] & 0xffff));
    r.sums[2] = ptx::exp2(r.sums[2]);
    r.sums[3] = ptx::reciprocal(1 + r.sums[2]);
  }
  warp[lane()] = r;
}

const char* model_scalars(Warp& warp) {
  for (Registers& r : warp) {
    r.a[0] = emulator::model_pack_bf16(r.sums[0], r.sums[1]);
    r.a[1] = emulator::model_pack_f16(r.sums[0], r.sums[1]);
    r.a[2] = emulator::model_round_tf32(r.sums[0]) >> 13;
    const float widened = emulator::model_widen_f16(r.a[1] & 0xffff);
    std::memcpy(&r.a[3], &widened, sizeof widened);
    r.sums[2] = emulator::model_exp2(r.sums[2]);
    r.sums[3] = emulator::model_reciprocal(1 + r.sums[2]);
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
  std::printf("%-28s %s\n", name, failures == 0 ? "matches its model" : "DIFFERS from its model");
  return failures;
}

}  // namespace
}  // namespace linattn::cuda

int main() try {
  using namespace linattn::cuda;
  using namespace linattn::emulator;
  int failures = count_failures("mma.sync bf16", Probe::kMmaBf16, model_mma_bf16);
  failures += count_failures("mma.sync f16", Probe::kMmaF16, model_mma_f16);
  failures += count_failures("mma.sync tf32", Probe::kMmaTf32, model_mma_tf32);
  failures += count_failures("cp.async, ldmatrix", Probe::kLoad, model_load_matrices);
  failures += count_failures("cp.async, ldmatrix.trans", Probe::kLoadTransposed,
                             model_load_matrices_transposed);
  failures += count_failures("movmatrix", Probe::kTranspose, model_transpose_matrix);
  failures += count_failures("shfl", Probe::kShuffle, model_shuffle);
  failures += count_failures("cvt, ex2", Probe::kScalars, model_scalars);
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
