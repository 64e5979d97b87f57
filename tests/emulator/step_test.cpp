// The step kernel on several tokens at once, against itself on one token at a time.
#include <gtest/gtest.h>

#include "emulated.h"

namespace linattn::test {
namespace {

using enum DType;
using Numbers = std::vector<std::int32_t>;

Integers view(const Numbers& numbers) { return {numbers.data(), 1, false}; }

// Every rule, on states that take one warp or several, in whole packs or not.
std::vector<Case> cases_like(Case of) {
  std::vector<Case> cases;
  of.key_sharing = of.value_sharing = 2;
  for (const auto& [key_dim, value_dim] : {std::pair{3, 6}, {140, 72}}) {
    of.key_dim = key_dim;
    of.value_dim = value_dim;
    for (const bool values_first : {false, true}) {
      of.values_first = values_first;
      const std::vector<Case> gated = with_gates(of);
      cases.insert(cases.end(), {gated[0], gated[2], gated[4]});
    }
  }
  return cases;
}

Array converted(const Array& array, DType dtype) {
  Array result(dtype, array.shape());
  for (std::size_t i = 0; i < array.size(); ++i) result.set(i, array.get(i));
  return result;
}

void expect_equal_states(const Results& a, int a_row, const Results& b, int b_row) {
  for (const auto part : {&Results::kv, &Results::z}) {
    const auto [rows, heads, height, width] = (a.*part).shape();
    for (int i = 0; rows > 0 && i < heads * height; ++i) {
      ASSERT_EQ((a.*part).row(a_row, i / height, i % height),
                (b.*part).row(b_row, i / height, i % height));
    }
  }
}

// Eight tokens are more than shared memory holds at once.
TEST(Step, SeveralTokensHaveTheBitsOfSingleOnes) {
  for (const DType dtype : {kFloat64, kBFloat16}) {
    for (const Case& of : cases_like({.dtype = dtype, .length = 8, .masked = true})) {
      Inputs inputs(of);
      const Results single = run_steps(emulated("", {}), of, inputs);
      const Results several = run_steps_on({}, emulated("", {.reverse = true}), of, inputs, 8);
      EXPECT_TRUE(several.out == single.out) << of.key_dim;
      expect_equal_states(several, 0, single, 0);
    }
  }
}

// The blocks and the heads that share the row must all have read it first.
TEST(Step, ASnapshotMayReplaceTheRowThatWasRead) {
  const Numbers slots{1, -1};
  const Numbers first{0, -1};
  const Numbers two{2, 2};
  for (const Case& of : cases_like({.batch = 2, .length = 3})) {
    Inputs inputs(of);
    const auto run_on = [&](const Pool& pool) {
      return run_steps_on(pool, emulated("", {}), of, inputs, 3);
    };
    const Results whole = run_on({view(first), 2});
    const Results accepted = run_on({.slots = view(first), .rows = 2, .accepted = view(two)});
    const Results moved = run_on({view(slots), 2, view(first), view(two), view(first)});
    EXPECT_TRUE(moved.out == whole.out) << of.key_dim;
    expect_equal_states(moved, 1, whole, 0);
    expect_equal_states(moved, 0, accepted, 0);
  }
}

TEST(Step, AHalfPoolRoundsOnlyWhatItStores) {
  for (const DType dtype : {kBFloat16, kFloat16}) {
    for (const Case& of : cases_like({.length = 2})) {
      Inputs narrow(of);
      Inputs wide(of);
      for (const auto part : {&Inputs::kv, &Inputs::z}) {
        narrow.*part = converted(wide.*part, dtype);
        wide.*part = converted(narrow.*part, kFloat32);
      }
      const Results actual = run_steps_on({}, emulated("", {}), of, narrow, 2);
      Results expected = run_steps_on({}, emulated("", {}), of, wide, 2);
      EXPECT_TRUE(actual.out == expected.out) << of.key_dim;
      expected.kv = converted(expected.kv, dtype);
      expected.z = converted(expected.z, dtype);
      expect_equal_states(actual, 0, expected, 0);
    }
  }
}

}  // namespace
}  // namespace linattn::test
