#include "attention/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace linattn::attention {
namespace {

Problem packed(const std::vector<std::int64_t>& offsets, std::int64_t length) {
  Problem problem;
  problem.batch = problem.heads = problem.key_dim = problem.value_dim = 1;
  problem.query_length = problem.key_length = length;
  problem.sequences = std::ssize(offsets) - 1;
  problem.offsets = {offsets.data(), 1, true};
  return problem;
}

TEST(Plan, SplitsOnlyWhenHeadsAreFew) {
  Problem problem;
  problem.batch = problem.sequences = 2;
  problem.heads = 4;
  problem.query_length = problem.key_length = 4096;
  EXPECT_EQ(make_plan(problem, 8, 128, 16).split.count, 1);
  EXPECT_EQ(make_plan(problem, 32, 128, 16).split.count, 4);
  EXPECT_EQ(make_plan(problem, 1 << 20, 1024, 16).split.count, 4);
}

TEST(Plan, SplitsTheDeltaRuleOnlyWithTransitionsThatPay) {
  Problem problem;
  problem.batch = problem.sequences = problem.heads = problem.beta.width = 1;
  problem.key_dim = problem.value_dim = 128;
  problem.query_length = problem.key_length = 4096;
  EXPECT_EQ(make_plan(problem, 4, 128, 16).split.count, 1);
  EXPECT_EQ(make_plan(problem, 4, 128, 16, true).split.count, 4);
  EXPECT_EQ(make_plan(problem, 64, 128, 16, true).split.count, 16);
  problem.value_dim = 8;
  EXPECT_EQ(make_plan(problem, 4, 128, 16, true).split.count, 2);
}

TEST(Plan, EachPackedTokenHasOneTaskAndEachSumOneEntry) {
  std::mt19937 random(0);
  for (int round = 0; round < 2000; ++round) {
    const std::int64_t length = std::uniform_int_distribution(0, 300)(random);
    std::vector<std::int64_t> offsets(1 + random() % 8);
    for (auto& offset : offsets)
      offset = std::uniform_int_distribution<std::int64_t>(0, length)(random);
    offsets[0] = 0;
    std::ranges::sort(offsets);
    const Problem problem = packed(offsets, length);
    const Plan plan = make_plan(problem, 1 + round % 12, 8, 4);

    std::vector<int> tasks_of_token(offsets.back());
    std::set<std::int64_t> entries;
    std::set<std::int64_t> finished;
    for (std::int64_t index = 0; index < task_count(problem, plan); ++index) {
      const Task task = locate(problem, plan, index);
      if (!task) continue;
      ASSERT_GE(task.keys.begin, offsets[task.sequence]);
      ASSERT_LE(task.keys.end, offsets[task.sequence + 1]);
      for (std::int64_t t = task.keys.begin; t < task.keys.end; ++t) ++tasks_of_token[t];
      if (task.is_last(Sweep::kForward)) finished.insert(task.sequence);
      for (int part = 0; task.segments > 1 && part < plan.parts; ++part) {
        const std::int64_t entry = task.first_entry + task.segment * plan.parts + part;
        ASSERT_LT(entry, plan.entries);
        ASSERT_TRUE(entries.insert(entry).second);
      }
    }
    ASSERT_EQ(std::ranges::count(tasks_of_token, 1), offsets.back());
    ASSERT_EQ(std::ssize(finished), problem.sequences);
  }
}

TEST(Plan, WrongOffsetsStayInsideTheTokensAndTheWorkspace) {
  std::mt19937 random(0);
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::int64_t> offsets(2 + random() % 8);
    for (auto& offset : offsets) offset = std::uniform_int_distribution(-50, 250)(random);
    const Problem problem = packed(offsets, 200);
    const Plan plan = make_plan(problem, 1 + round % 12, 8, 4);
    for (std::int64_t index = 0; index < task_count(problem, plan); ++index) {
      const Task task = locate(problem, plan, index);
      if (!task) continue;
      ASSERT_TRUE(0 <= task.keys.begin && task.keys.begin <= task.keys.end && task.keys.end <= 200);
      ASSERT_LT(task.sequence, problem.sequences);
      ASSERT_TRUE(task.segments == 1 || task.first_entry + task.sums(false) <= plan.entries);
    }
  }
}

}  // namespace
}  // namespace linattn::attention
