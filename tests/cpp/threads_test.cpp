#include "cpu/threads.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

namespace linattn::cpu {
namespace {

using Tasks = std::vector<std::int64_t>;

// Each worker starts when the one before has finished, which is the worst that a pool can do.
std::vector<Tasks> taken_in_turn(int workers, std::int64_t tasks, Stealing stealing) {
  const Threads in_turn{workers, [](int count, const std::function<void(int)>& work) {
                          for (int w = 0; w < count; ++w) work(w);
                        }};
  std::vector<Tasks> taken;
  const auto worker = [&](Queue& queue) {
    Tasks& own = taken.emplace_back();
    for (std::int64_t index = 0; take(queue, index);) own.push_back(index);
  };
  share_tasks(in_turn, workers, tasks, worker, stealing);
  return taken;
}

TEST(Threads, AnEagerWorkerStealsAllFromTheEnd) {
  EXPECT_EQ(taken_in_turn(2, 7, Stealing::kEager), (std::vector<Tasks>{{0, 1, 2, 6, 5, 4, 3}, {}}));
}

TEST(Threads, AReluctantWorkerLeavesAQuarterOfEachShare) {
  EXPECT_EQ(taken_in_turn(3, 12, Stealing::kReluctant),
            (std::vector<Tasks>{{0, 1, 2, 3, 7, 6, 5, 11, 10, 9}, {4}, {8}}));
}

TEST(Threads, EachTaskRunsOnce) {
  const Threads threads{4, [](int count, const std::function<void(int)>& work) {
                          std::vector<std::jthread> started;
                          started.reserve(count);
                          for (int w = 0; w < count; ++w) started.emplace_back(work, w);
                        }};
  for (const Stealing stealing : {Stealing::kEager, Stealing::kReluctant}) {
    for (const std::int64_t tasks : {0, 1, 3, 5, 100'003}) {
      std::vector<std::atomic<int>> runs(tasks);
      const auto worker = [&](Queue& queue) {
        for (std::int64_t index = 0; take(queue, index);) ++runs.at(index);
      };
      share_tasks(threads, threads.count, tasks, worker, stealing);
      for (const std::atomic<int>& count : runs) ASSERT_EQ(count, 1) << tasks << " tasks";
    }
  }
}

}  // namespace
}  // namespace linattn::cpu
