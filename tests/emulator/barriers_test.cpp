// The emulator catches misuse of named barriers: a pipeline of two buffers, with one fault at a
// time.
#include <gtest/gtest.h>

#include <vector>

#include "cuda/launch.h"
#include "cuda/tiles/warp.cuh"

namespace linattn::cuda {
namespace {

enum class Fault : std::uint8_t {
  kNone,
  kWriteAfterArrival,
  kReadAfterArrival,
  kNoSyncwarp,
  kProducersNeverWait,
  kConsumersNeverWait,
  kNoFirstArrival,
  kLastArrival,
  kWrongSize,
  kTooManyWarps
};

constexpr int kTeam = 2 * kWarp;  // producers, and as many consumers
constexpr int kThreads = 2 * kTeam;
constexpr int kRounds = 6;
constexpr int kFull = 1;
constexpr int kEmpty = 3;

template <int kStage>
void produce(int* buffer, int round, Fault fault) {
  if (fault != Fault::kProducersNeverWait) ptx::wait_at_barrier<kEmpty + kStage, kThreads>();
  if (fault != Fault::kWriteAfterArrival) buffer[thread_index()] = round;
  ptx::arrive_at_barrier<kFull + kStage, kThreads>();
  if (fault == Fault::kWriteAfterArrival) buffer[thread_index()] = round;
}

template <int kStage>
int consume(const int* buffer, int round, Fault fault) {
  if (fault == Fault::kWrongSize) ptx::wait_at_barrier<kFull + kStage, kThreads - kWarp>();
  if (fault != Fault::kConsumersNeverWait) ptx::wait_at_barrier<kFull + kStage, kThreads>();
  const int* own = buffer + thread_index() - kTeam;
  const int taken = *own;
  if (round + 2 < kRounds || fault == Fault::kLastArrival)
    ptx::arrive_at_barrier<kEmpty + kStage, kThreads>();
  return fault == Fault::kReadAfterArrival ? *own : taken;
}

// The consumers add up the rounds' numbers, and each stores the sum of its neighbour.
__global__ void pipeline(int* sums, Fault fault) {
  auto* buffers = reinterpret_cast<int (*)[kTeam]>(ptx::shared_memory());
  if (fault == Fault::kTooManyWarps) ptx::wait_at_barrier<5, kTeam>();
  if (thread_index() < kTeam) {
    for (int round = 0; round < kRounds; round += 2) {
      produce<0>(buffers[0], round, fault);
      produce<1>(buffers[1], round + 1, fault);
    }
    return;
  }
  if (fault != Fault::kNoFirstArrival) ptx::arrive_at_barrier<kEmpty, kThreads>();
  ptx::arrive_at_barrier<kEmpty + 1, kThreads>();
  int sum = 0;
  for (int round = 0; round < kRounds; round += 2) {
    sum += consume<0>(buffers[0], round, fault);
    sum += consume<1>(buffers[1], round + 1, fault);
  }
  const int consumer = thread_index() - kTeam;
  __syncwarp();  // must not cover for the next one
  buffers[2][consumer] = sum;
  if (fault != Fault::kNoSyncwarp) __syncwarp();
  sums[consumer] = buffers[2][consumer ^ 1];
}

bool adds_up(Fault fault, bool reverse = false) {
  emulator::settings = {.reverse = reverse};
  std::vector<int> sums(kTeam);
  launch(pipeline, {1, kThreads, sizeof(int) * 3 * kTeam}, nullptr, sums.data(), fault);
  return sums == std::vector(kTeam, kRounds * (kRounds - 1) / 2);
}

TEST(Barriers, TheSoundPipelinePassesInBothOrders) {
  EXPECT_TRUE(adds_up(Fault::kNone));
  EXPECT_TRUE(adds_up(Fault::kNone, true));
}

TEST(Barriers, AnUnorderedAccessShows) {
  for (const Fault fault :
       {Fault::kWriteAfterArrival, Fault::kReadAfterArrival, Fault::kNoSyncwarp}) {
#ifdef __SANITIZE_THREAD__
    EXPECT_DEATH(adds_up(fault), "ThreadSanitizer: data race");
    EXPECT_DEATH(adds_up(fault, true), "ThreadSanitizer: data race");
#else
    EXPECT_FALSE(adds_up(fault) && adds_up(fault, true)) << static_cast<int>(fault);
#endif
  }
}

TEST(Barriers, MisuseIsFatal) {
  EXPECT_DEATH(adds_up(Fault::kProducersNeverWait), "overflow");
  EXPECT_DEATH(adds_up(Fault::kConsumersNeverWait, true), "overflow");
  EXPECT_DEATH(adds_up(Fault::kTooManyWarps), "overflow");
  EXPECT_DEATH(adds_up(Fault::kNoFirstArrival), "deadlock");
  EXPECT_DEATH(adds_up(Fault::kLastArrival), "exit with a barrier pending");
  EXPECT_DEATH(adds_up(Fault::kWrongSize), "disagree on the size");
}

}  // namespace
}  // namespace linattn::cuda
