// What every back end must do with the passes of the window's softmax part.
#include <gtest/gtest.h>

#include "contract.h"
#include "window_trial.h"

namespace linattn::test {
namespace {

using enum DType;

class WindowContract : public testing::TestWithParam<Backend> {
 protected:
  static void check(const WindowCase& of) {
    SCOPED_TRACE(testing::Message() << "dtype " << static_cast<int>(of.dtype) << ", " << of.length
                                    << " tokens, K " << of.key_dim << ", window " << of.window
                                    << ", sinks " << of.sinks << ", masked " << of.masked);
    const WindowInputs inputs(of);
    const WindowResults actual = run(GetParam(), of, inputs);
    const WindowResults expected = by_definition(of, inputs);
    const auto compare = [&](const char* name, const Array& x, const Array& exact, double bound) {
      EXPECT_LE(distance(x, exact), bound * norm_of(exact)) << name;
    };
    const double bound = bound_of(of.dtype);
    compare("out", actual.out, expected.out, bound);
    compare("final keys", actual.moved_key.state, expected.moved_key.state, 0);
    compare("final values", actual.moved_value.state, expected.moved_value.state, 0);
    EXPECT_EQ(actual.lengths, expected.lengths);
    if (of.is_step) return;
    compare("evicted keys", actual.moved_key.tokens, expected.moved_key.tokens, bound);
    compare("evicted values", actual.moved_value.tokens, expected.moved_value.tokens, bound);
    compare("blends", actual.blends, expected.blends, bound);
    compare("dq", actual.grad_query, expected.grad_query, bound);
    compare("dk", actual.grad_key.tokens, expected.grad_key.tokens, bound);
    compare("dv", actual.grad_value.tokens, expected.grad_value.tokens, bound);
    compare("the state's dk", actual.grad_key.state, expected.grad_key.state, bound);
    compare("the state's dv", actual.grad_value.state, expected.grad_value.state, bound);
  }
};

TEST_P(WindowContract, DtypesAndWidths) {
  for (const DType dtype : {kFloat32, kFloat64, kBFloat16, kFloat16}) {
    for (const auto& [key_dim, value_dim] : {std::pair{24, 8}, {72, 128}, {3, 137}})
      check({.dtype = dtype, .length = 35, .key_dim = key_dim, .value_dim = value_dim});
  }
}

TEST_P(WindowContract, WindowsAndSinksOfSeveralBlocks) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    check({.dtype = dtype, .length = 140, .window = 200, .sinks = 0, .held = {190}});
    check({.dtype = dtype, .length = 40, .window = 3, .sinks = 130, .held = {110}});
    check({.dtype = dtype, .length = 20, .window = 0, .held = {1}});
  }
}

TEST_P(WindowContract, MasksAndPacking) {
  for (const DType dtype : {kFloat32, kFloat16}) {
    for (const bool masked : {false, true}) {
      check({.dtype = dtype, .length = 30, .held = {0, 1, 9}, .masked = masked});
      check({.dtype = dtype,
             .length = 160,
             .held = {30, 5, 0},
             .masked = masked,
             .offsets = {0, 9, 9, 150}});
    }
  }
}

TEST_P(WindowContract, OneToken) {
  for (const DType dtype : {kFloat32, kFloat64, kBFloat16}) {
    for (const bool is_step : {false, true}) {
      for (const int window : {0, 1, 70}) {
        check({.dtype = dtype,
               .length = 1,
               .key_dim = 19,
               .value_dim = 72,
               .window = window,
               .held = {window + 2, 0, window + 2, 1, window / 2},
               .masked = true,
               .is_step = is_step});
      }
    }
  }
}

TEST_P(WindowContract, TurnedRings) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const int turns : {0, 9, 69}) {
      WindowCase of{.dtype = dtype, .length = 20, .window = 70, .held = {72, 12, 72, 40, 2}};
      of.masked = true;
      of.turns = turns;
      if (turns > 0) check(of);
      of.length = 1;
      of.is_step = true;
      check(of);
      of.ring = true;
      check(of);
    }
  }
}

TEST_P(WindowContract, StepsOfSeveralTokens) {
  WindowCase of{.dtype = kBFloat16, .length = 90, .window = 70, .held = {72, 12, 72, 2}};
  of.offsets = {0, 1, 6, 9, 90};
  of.masked = of.is_step = true;
  check(of);  // which keeps the states in order
  of.turns = 68;
  check(of);
}

// The kernels check neither offsets nor lengths. A sanitizer must see no access out of bounds.
TEST_P(WindowContract, WrongOffsetsAndLengthsStayInBounds) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const std::int64_t held : {-(1 << 30), 1 << 30}) {
      const WindowCase wrong{
          .dtype = dtype, .held = {held}, .masked = true, .offsets = {-70, 1 << 30}};
      WindowCase right = wrong;
      right.held = {held < 0 ? 0 : 22};
      right.offsets = {0, wrong.length};
      EXPECT_TRUE(run(GetParam(), wrong, WindowInputs(right)).grad_query ==
                  run(GetParam(), right, WindowInputs(right)).grad_query);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, WindowContract, testing::ValuesIn(backends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace linattn::test
