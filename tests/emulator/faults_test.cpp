// The emulator catches what it is there to catch: a small kernel, with one fault at a time.
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "cuda/launch.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda {
namespace {

enum class Fault : std::uint8_t {
  kNone,
  kNoBarrier,
  kNoWait,
  kOverRead,
  kMisaligned,
  kDivergentBarrier,
  kDivergentLane,
  kBankConflict
};

constexpr int kThreads = 64;
constexpr int kWords = 4 * kThreads;

// The second warp copies out what the first one fetched.
__global__ void relay(const std::uint32_t* from, std::uint32_t* to, Fault fault) {
  auto* staged = reinterpret_cast<std::uint32_t*>(ptx::shared_memory());
  const int shift = fault == Fault::kOverRead ? 4 : fault == Fault::kMisaligned ? 1 : 0;
  ptx::copy_async(staged + 4 * thread_index(), from + 4 * thread_index() + shift, true);
  ptx::commit_copies();
  if (fault != Fault::kNoWait) ptx::wait_for_copies<0>();
  if (fault != Fault::kNoBarrier && (fault != Fault::kDivergentBarrier || warp() == 0))
    __syncthreads();
  if (fault == Fault::kDivergentLane && lane() == 5) __shfl_sync(~0U, 0, 0);
  if (warp() == 1) {
    std::uint32_t loaded[4];
    ptx::load_matrices(loaded, staged + 4 * (fault == Fault::kBankConflict ? 2 * lane() : lane()));
    for (int m = 0; m < 4; ++m) to[m * kWarp + lane()] = loaded[m];
  }
  ptx::wait_for_copies<0>();
}

bool relays(Fault fault, bool reverse = false) {
  emulator::settings = {.reverse = reverse};
  std::vector<std::uint32_t> from(kWords);
  std::iota(from.begin(), from.end(), 0);
  std::vector<std::uint32_t> to(kWords / 2);
  launch(relay, {1, kThreads, 4 * kWords}, nullptr, from.data(), to.data(), fault);
  return std::equal(to.begin(), to.end(), from.begin());
}

TEST(Faults, TheSoundKernelPassesInBothOrders) {
  EXPECT_TRUE(relays(Fault::kNone));
  EXPECT_TRUE(relays(Fault::kNone, true));
}

#ifdef __SANITIZE_THREAD__
TEST(Faults, AMissingBarrierIsARaceEvenInTheHarmlessOrder) {
  EXPECT_DEATH(relays(Fault::kNoBarrier), "ThreadSanitizer: data race");
}
#else
TEST(Faults, AMissingBarrierShowsInReverseOrder) {
  EXPECT_TRUE(relays(Fault::kNoBarrier));
  EXPECT_FALSE(relays(Fault::kNoBarrier, true));
}

TEST(Faults, AMissingWaitShows) { EXPECT_FALSE(relays(Fault::kNoWait, true)); }
#endif

#ifdef __SANITIZE_ADDRESS__
TEST(Faults, AnOverReadIsFatal) { EXPECT_DEATH(relays(Fault::kOverRead), "heap-buffer-overflow"); }
#endif

TEST(Faults, MisuseIsFatal) {
  EXPECT_DEATH(relays(Fault::kMisaligned), "misaligned");
  EXPECT_DEATH(relays(Fault::kDivergentBarrier), "deadlock|data race");
  EXPECT_DEATH(relays(Fault::kDivergentLane), "a warp diverged");
  EXPECT_DEATH(relays(Fault::kBankConflict), "bank conflict");
}

__global__ void idle() {}

TEST(Faults, LaunchesPastTheLimitsAreRefused) {
  emulator::settings = {.shared_bytes = 99 << 10};
  const auto status = [](unsigned blocks, unsigned threads, std::size_t shared_bytes) {
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes, nullptr};
    return cudaLaunchKernelEx(&config, idle);
  };
  EXPECT_EQ(status(1, 32, 48 << 10), cudaSuccess);
  EXPECT_EQ(status(0, 32, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(status(1U << 31, 32, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(status(1, 1056, 0), cudaErrorInvalidConfiguration);
  EXPECT_EQ(status(1, 32, 49 << 10), cudaErrorInvalidValue);  // without asking first
  EXPECT_NO_THROW(launch(idle, {1, 32, 99 << 10}, nullptr));
  EXPECT_THROW(launch(idle, {1, 32, 100 << 10}, nullptr), std::runtime_error);
}

}  // namespace
}  // namespace linattn::cuda
