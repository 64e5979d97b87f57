// block_races.cpp reports each kind of race between two blocks, and no access that is safe.
#include <gtest/gtest.h>

#include <cstring>
#include <string>

#include "cuda/launch.h"
#include "cuda/tiles/packs.cuh"

namespace linattn::cuda {
namespace {

// The first four access one byte, and the others the 16 of a pack.
enum class Access : std::uint8_t {
  kNone,
  kRead,
  kWrite,
  kReadAndWrite,
  kLoadPack,
  kStorePack,
  kCopyAsync,
  kCopyAbsent,
  kMemcpyFrom,
  kMemcpyTo,
  kMemset
};
using enum Access;

struct Action {
  Access access = kNone;
  int offset = 0;
};

// The last thread of block 0 takes the first action, and that of block 2 the second.
__global__ void act(char* memory, Action first, Action second) {
  if (blockIdx.x == 1 || thread_index() != kWarp - 1) return;
  const Action action = blockIdx.x == 0 ? first : second;
  char* global = memory + action.offset;
  auto* staged = reinterpret_cast<char*>(ptx::shared_memory());
  const auto pack_at = [](char* at) -> Pack<float>& { return *reinterpret_cast<Pack<float>*>(at); };
  const Access access = action.access;
  if (access == kRead) *staged = *global;
  if (access == kWrite) *global = 1;
  if (access == kReadAndWrite) ++*global;
  if (access == kLoadPack) pack_at(staged) = pack_at(global);
  if (access == kStorePack) pack_at(global) = pack_at(staged);
  if (access == kCopyAsync || access == kCopyAbsent)
    ptx::copy_async(staged, global, access == kCopyAsync);
  if (access == kMemcpyFrom) std::memcpy(staged, global, kPackBytes);
  if (access == kMemcpyTo) std::memcpy(global, staged, kPackBytes);
  if (access == kMemset) std::memset(global, 0, kPackBytes);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

class BlockRaces : public testing::Test {
 protected:
  static constexpr int kPage = 4096;

  BlockRaces() { emulator::settings = {}; }

  void run(Action first, Action second) {
    launch(act, {3, kWarp, kPackBytes}, nullptr, memory_, first, second);
  }

  // The launches must end without a report. Then the process exits by itself.
  template <class Launches>
  static void expect_no_race(Launches launches) {
    EXPECT_EXIT((launches(), std::_Exit(0)), testing::ExitedWithCode(0), "^$");
  }

 private:
  alignas(kPage) char memory_[2 * kPage] = {};
};

TEST_F(BlockRaces, TwoAccessesRaceIfOneWrites) {
  EXPECT_DEATH(run({kWrite}, {kWrite}), "a write-write race between blocks");
  EXPECT_DEATH(run({kWrite}, {kRead}), "a write-read race between blocks");
  EXPECT_DEATH(run({kRead}, {kWrite}), "a read-write race between blocks");
  EXPECT_DEATH(run({kReadAndWrite}, {kRead}), "a write-read race between blocks");
}

TEST_F(BlockRaces, TheReportNamesTheBlocksTheKernelAndTheLines) {
  const std::string place = " in:\n[^\n]*act[^\n]* at [^\n]*block_races_test.cpp:[0-9]+";
  EXPECT_DEATH(run({kWrite}, {kRead}),
               "Block 0 of 3 writes a byte" + place + ".*Block 2 then reads it" + place);
  emulator::settings.reverse = true;
  EXPECT_DEATH(run({kWrite}, {kRead}), "Block 2 of 3 reads a byte.*Block 0 then writes it");
}

TEST_F(BlockRaces, AWideAccessCoversEachOfItsBytesAndNoOther) {
  for (const Access wide : {kLoadPack, kStorePack, kCopyAsync, kMemcpyFrom, kMemcpyTo, kMemset}) {
    SCOPED_TRACE(static_cast<int>(wide));
    const bool writes = wide == kStorePack || wide == kMemcpyTo || wide == kMemset;
    for (const int inside : {16, 31}) {
      EXPECT_DEATH(run({wide, 16}, {kWrite, inside}),
                   writes ? "write-write race" : "read-write race");
    }
    expect_no_race([&] {
      for (const int outside : {15, 32}) run({wide, 16}, {kWrite, outside});
    });
  }
}

TEST_F(BlockRaces, AnAccessMaySpanTwoPages) {
  EXPECT_DEATH(run({kMemset, kPage - 8}, {kRead, kPage + 7}), "write-read race");
  expect_no_race([&] { run({kMemset, kPage - 8}, {kRead, kPage + 8}); });
}

TEST_F(BlockRaces, NeighbouringBytesAreNoRace) {
  expect_no_race([&] { run({kReadAndWrite, 0}, {kReadAndWrite, 1}); });
}

TEST_F(BlockRaces, SharedReadsAreNoRace) {
  expect_no_race([&] { run({kRead}, {kCopyAsync}); });
}

TEST_F(BlockRaces, ACopyOfZerosReadsNothing) {
  expect_no_race([&] { run({kWrite}, {kCopyAbsent}); });
}

TEST_F(BlockRaces, ConsecutiveLaunchesAreNoRace) {
  expect_no_race([&] {
    run({kWrite}, {});
    run({}, {kWrite});
    run({kRead}, {});
  });
}

}  // namespace
}  // namespace linattn::cuda
