// What every back end must do with a Problem.
#include "contract.h"

#include <gtest/gtest.h>

#include <cmath>

#include "half.h"

namespace linattn::test {

void expect_within_bounds(const Case& of, const Inputs& inputs, const Results& actual, bool steps) {
  SCOPED_TRACE(
      testing::Message() << "dtype " << int(of.dtype) << ", feature map " << int(of.feature_map)
                         << ", causal " << of.causal << ", T " << of.length << ", K " << of.key_dim
                         << ", V " << of.value_dim << ", decay " << int(of.decay) << ", delta "
                         << of.delta << ", low rank " << of.low_rank << ", state space "
                         << of.state_space << ", skip " << int(of.skip) << ", gated " << of.gated
                         << ", raw " << int(of.decay_form) << (steps ? ", stepwise" : ""));
  Results expected = run_reference(of, inputs);
  for (const auto summed : {&Results::grad_query, &Results::grad_key})
    expected.*summed = sum_heads(expected.*summed, (actual.*summed).shape()[1]);
  const double bound = bound_of(of.dtype);
  const auto expect_within = [&](const char* name, Array Results::* result) {
    EXPECT_LE(distance(actual.*result, expected.*result), bound * norm_of(expected.*result))
        << name;
  };
  expect_within("out", &Results::out);
  expect_within("kv", &Results::kv);
  expect_within("z", &Results::z);
  if (steps) return;
  if (of.normalize && of.key_dim == 1) {  // the query cancels out of the quotient
    EXPECT_LE(distance(actual.grad_query, expected.grad_query),
              bound * norm_of(expected.grad_value));
  } else {
    expect_within("grad_query", &Results::grad_query);
  }
  expect_within("grad_key", &Results::grad_key);
  expect_within("grad_value", &Results::grad_value);
  expect_within("grad_kv", &Results::grad_kv);
  expect_within("grad_z", &Results::grad_z);
  expect_within("grad_log_decay", &Results::grad_log_decay);
  expect_within("grad_beta", &Results::grad_beta);
  expect_within("grad_a", &Results::grad_a);
  expect_within("grad_b", &Results::grad_b);
  expect_within("grad_dt", &Results::grad_dt);
  expect_within("grad_rate", &Results::grad_rate);
  expect_within("grad_skip", &Results::grad_skip);
  expect_within("grad_gate", &Results::grad_gate);
  expect_within("grad_own", &Results::grad_own);
  expect_within("grad_divisor", &Results::grad_divisor);
  expect_within("grad_raw_decay", &Results::grad_raw_decay);
  expect_within("grad_raw_beta", &Results::grad_raw_beta);
  // A weight's gradient is a sum that may be near 0 by chance. Its terms give its usual size.
  for (const auto weight : {&Results::grad_log_rate, &Results::grad_decay_bias}) {
    EXPECT_LE(distance(actual.*weight, expected.*weight),
              bound * std::max(norm_of(expected.*weight), norm_of(expected.grad_raw_decay)));
  }
}

namespace {

using enum DType;
using enum FeatureMap;

constexpr std::array kDTypes{kFloat32, kFloat64, kBFloat16, kFloat16};

class Contract : public testing::TestWithParam<Backend> {
 protected:
  static void check(const Case& of) { compare(of, false); }
  static void check_steps(const Case& of) { compare(of, true); }

  // With one key channel that is 1, the unnormalised output is `scale` times the value.
  static Array scaled(DType dtype, double scale, const std::vector<double>& values) {
    const Case of{.dtype = dtype,
                  .heads = static_cast<int>(values.size()) / 64,
                  .length = 1,
                  .key_dim = 1,
                  .value_dim = 64,
                  .causal = false,
                  .feature_map = kIdentity,
                  .normalize = false,
                  .scale = scale};
    Inputs inputs(of);
    for (std::size_t i = 0; i < values.size(); ++i) inputs.value.set(i, values[i]);
    for (int head = 0; head < of.heads; ++head) {
      inputs.query.set(head, 1);
      inputs.key.set(head, 1);
    }
    return run(GetParam(), of, inputs).out;
  }

 private:
  static void compare(const Case& of, bool steps) {
    Inputs inputs(of);
    expect_within_bounds(of, inputs, (steps ? run_steps : run)(GetParam(), of, inputs), steps);
  }
};

TEST_P(Contract, DTypes) {
  for (const DType dtype : kDTypes) {
    check({.dtype = dtype, .batch = 2, .heads = 1, .masked = true});
    check({.dtype = dtype, .heads = 1, .causal = false, .masked = true});
    check_steps({.dtype = dtype, .batch = 2, .length = 3, .masked = true});
  }
}

TEST_P(Contract, FeatureMaps) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    check({.dtype = dtype, .heads = 1, .key_dim = 32, .feature_map = kRelu});
    for (const FeatureMap map : {kElu, kRelu, kIdentity, kL2Norm}) {
      check({.dtype = dtype, .heads = 1, .feature_map = map, .normalize = false});
      check_steps({.dtype = dtype, .length = 2, .feature_map = map, .normalize = false});
    }
  }
}

// Whole chunks of a head without padding, and heads with only K or only V beyond 64.
TEST_P(Contract, FeatureMapsOnWideHeads) {
  for (const auto& [key_dim, value_dim] : {std::pair{128, 128}, {128, 40}, {40, 128}}) {
    for (const FeatureMap map : {kElu, kRelu, kIdentity, kL2Norm}) {
      check({.dtype = key_dim == value_dim ? kBFloat16 : kFloat16,
             .heads = 1,
             .length = map == kElu ? 160 : 40,
             .key_dim = key_dim,
             .value_dim = value_dim,
             .causal = map != kRelu,
             .feature_map = map,
             .normalize = map == kElu || map == kRelu});
    }
  }
}

TEST_P(Contract, ChunkEdges) {
  for (const DType dtype : {kFloat32, kFloat16}) {
    for (const int length : {0, 1, 2, 15, 16, 17, 63, 64, 65, 129}) {
      check({.dtype = dtype, .heads = 1, .length = length});
    }
  }
}

TEST_P(Contract, HeadSizes) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const auto& [key_dim, value_dim] :
         {std::pair{1, 5}, {3, 1}, {60, 17}, {100, 150}, {64, 64}, {48, 112}, {128, 128}}) {
      Case of{.dtype = dtype, .heads = 1, .length = 67, .key_dim = key_dim, .value_dim = value_dim};
      check(of);
      of.length = 2;
      check_steps(of);
    }
  }
}

TEST_P(Contract, SharedHeads) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (Case of : {Case{.dtype = dtype, .heads = 4, .key_sharing = 4, .value_sharing = 2},
                    Case{.dtype = dtype, .heads = 4, .query_sharing = 4, .key_sharing = 2}}) {
      of.length = 5;
      check(of);
      check_steps(of);
    }
  }
}

TEST_P(Contract, SharedHeadsWithoutOrder) {
  for (const int length : {0, 70, 900}) {
    Case of{.heads = 4, .length = length, .causal = false, .key_sharing = 4, .value_sharing = 4};
    check(of);
    of.masked = true;
    of.offsets = {0, length / 9, length / 9, length - length / 7};
    check(of);
  }
}

TEST_P(Contract, StatesWithValuesFirst) {
  for (const auto& [key_dim, value_dim] : {std::pair{3, 70}, {128, 64}, {150, 5}}) {
    const Case shared{.length = 3,
                      .key_dim = key_dim,
                      .value_dim = value_dim,
                      .key_sharing = 2,
                      .value_sharing = 2,
                      .masked = true,
                      .values_first = true};
    check_steps(shared);
    for (const Case& of : with_gates(shared)) check_steps(of);
  }
}

// Slots on a GPU are checked only after the step.
TEST_P(Contract, AStepSkipsSlotsOutsideThePool) {
  const Case of{.batch = 3, .length = 1};
  Inputs inputs(of);
  const std::array<std::int32_t, 3> slots{-7, 1, 3};
  const Results plain = run_steps(GetParam(), of, inputs);
  const Results pooled = run_steps_on({{slots.data(), 1, false}, 3}, GetParam(), of, inputs);
  for (int b = 0; b < 3; ++b) {
    EXPECT_EQ(pooled.out.row(b, 1, 0),
              b == 1 ? plain.out.row(b, 1, 0) : std::vector<double>(of.value_dim));
    EXPECT_EQ(pooled.kv.row(b, 1, 5), (b == 1 ? plain.kv : inputs.kv).row(b, 1, 5));
  }
}

TEST_P(Contract, CrossLengths) {
  for (const DType dtype : {kFloat32, kFloat16}) {
    for (const auto& [queries, keys] : {std::pair{0, 9}, {9, 0}, {3, 600}, {600, 3}}) {
      check({.dtype = dtype,
             .heads = 1,
             .length = keys,
             .query_length = queries,
             .key_dim = 48,
             .value_dim = 48,
             .causal = false});
    }
  }
}

TEST_P(Contract, OneLongHead) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    Case of{
        .dtype = dtype, .heads = 1, .length = 800, .key_dim = 32, .value_dim = 32, .masked = true};
    check(of);
    of.offsets = {0, 3, 3, 600, 790};
    check(of);
    of.causal = false;
    check(of);
  }
}

TEST_P(Contract, Gates) {
  for (const DType dtype : {kFloat64, kBFloat16}) {
    for (Case of : with_gates({.dtype = dtype,
                               .length = 35,
                               .key_dim = 24,
                               .value_dim = 8,
                               .key_sharing = 2,
                               .value_sharing = 2,
                               .masked = true})) {
      check(of);
      of.length = 3;
      check_steps(of);
    }
  }
}

TEST_P(Contract, IgnoredQueries) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (Case of : with_gates({.dtype = dtype,
                               .heads = 1,
                               .length = 35,
                               .feature_map = kIdentity,
                               .normalize = false,
                               .masked = true,
                               .ignores_queries = true})) {
      check(of);
      of.length = 4;
      check_steps(of);
    }
  }
}

// Shared heads and odd sizes, and then one head long enough to be split, with a tail.
TEST_P(Contract, RawGates) {
  const Case raw{.length = 35,
                 .feature_map = kL2Norm,
                 .normalize = false,
                 .masked = true,
                 .delta = true,
                 .ignores_queries = true};
  for (const Decay decay : {Decay::kPerToken, Decay::kPerChannel}) {
    for (const DType dtype : kDTypes) {
      const bool other = dtype == kFloat64 || dtype == kFloat16;
      Case of = raw;
      of.dtype = dtype;
      of.decay = decay;
      of.decay_form = other ? DecayForm::kBounded : DecayForm::kSoftplus;
      of.largest_beta = other ? 2 : 1;
      of.key_dim = size_of(dtype) == 2 ? 24 : 19;
      of.key_sharing = 2;
      of.value_sharing = other ? 2 : 1;
      check(of);
      of.length = 3;
      check_steps(of);
      if (other) continue;
      of.heads = of.key_sharing = 1;
      of.length = 300;
      of.offsets = {0, 3, 3, 295};
      of.largest_beta = dtype == kFloat32 ? 0 : 1;
      check(of);
    }
  }
}

TEST_P(Contract, GatesOnOddSizes) {
  for (Case of : with_gates(
           {.heads = 1, .length = 19, .key_dim = 35, .value_dim = 131, .offsets = {0, 0, 17}})) {
    check(of);
    of.length = 2;
    of.offsets = {};
    check_steps(of);
  }
}

// Every rule at each size to which a GPU pads K.
TEST_P(Contract, HalfPrecisionHeadsUpTo256) {
  for (const DType dtype : {kBFloat16, kFloat16}) {
    for (const auto& [key_dim, value_dim] : {std::pair{20, 70}, {72, 9}, {153, 16}, {256, 8}}) {
      Case of{.dtype = dtype, .heads = 1, .length = 35, .key_dim = key_dim, .value_dim = value_dim};
      for (const Case& gated : with_gates(of)) check(gated);
      of.normalize = false;
      for (const Case& gated : with_gates(of)) {
        if (!gated.delta && !gated.low_rank) check(gated);
      }
    }
  }
}

TEST_P(Contract, WideHeadsWithoutGates) {
  check({.dtype = kBFloat16, .heads = 1, .key_dim = 256, .value_dim = 256, .normalize = false});
  for (const bool causal : {true, false}) {
    check({.dtype = causal ? kFloat16 : kBFloat16,
           .length = 110,
           .key_dim = 153,
           .value_dim = 24,
           .causal = causal,
           .key_sharing = 2,
           .value_sharing = 2,
           .masked = true,
           .offsets = {0, 3, 3, 100}});
  }
  for (const auto& [queries, keys] : {std::pair{0, 9}, {9, 0}, {3, 70}, {70, 3}}) {
    check({.dtype = kFloat16,
           .heads = 1,
           .length = keys,
           .query_length = queries,
           .value_dim = 136,
           .causal = false});
  }
}

TEST_P(Contract, HalfPrecisionHeadsBeyond256) {
  const Case wide_keys{
      .dtype = kBFloat16, .heads = 1, .length = 19, .key_dim = 263, .value_dim = 9, .masked = true};
  check(wide_keys);
  for (const Case& of : with_gates(wide_keys)) check(of);
  check({.dtype = kFloat16, .heads = 1, .length = 19, .key_dim = 12, .value_dim = 520});
}

TEST_P(Contract, DecayOnOneLongHead) {
  check({.heads = 1, .length = 560, .key_dim = 32, .value_dim = 32, .decay = Decay::kPerChannel});
  Case of{
      .dtype = kBFloat16, .heads = 1, .length = 1100, .masked = true, .decay = Decay::kPerToken};
  check(of);
  of.offsets = {0, 3, 3, 1090};
  check(of);
  check(
      {.dtype = kFloat16, .heads = 1, .key_dim = 128, .value_dim = 72, .decay = Decay::kPerToken});
}

TEST_P(Contract, LowRankAtChunkEdges) {
  for (const DType dtype : {kFloat32, kFloat16}) {
    for (const int length : {1, 7, 8, 9, 16, 17, 32, 33, 137})
      check(with_low_rank({.dtype = dtype, .heads = 1, .length = length}));
    check(with_low_rank({.dtype = dtype, .length = 21, .key_dim = 1, .value_dim = 3}));
  }
}

// On a CPU the head is split into two segments, and then into three.
TEST_P(Contract, ErasingRulesOnOneLongHead) {
  for (const int length : {300, 420}) {
    const Case of{.heads = 1, .length = length, .key_dim = 12, .value_dim = 20, .masked = true};
    for (Case gated : with_gates(of)) {
      if (!gated.delta && !gated.low_rank) continue;
      if (gated.decay == Decay::kPerChannel) gated.offsets = {0, 3, 3, length - 5};
      check(gated);
    }
  }
}

TEST_P(Contract, StateSpace) {
  for (const DType dtype : kDTypes) {
    const bool is_half = size_of(dtype) == 2;
    for (const Skip skip : {Skip::kNone, Skip::kPerHead, Skip::kPerChannel}) {
      Case of = with_state_space(
          {.dtype = dtype,
           .batch = 2,
           .length = 37,
           .key_dim = 24,
           .value_dim = 8,
           .query_sharing = 2,
           .key_sharing = 2,
           .masked = skip != Skip::kPerHead,
           .values_first = is_half,
           .skip = skip,
           .gated = (skip == Skip::kPerHead) == (dtype == kFloat16 || dtype == kFloat64),
           .bare_dt = skip == Skip::kNone,
           .narrow = dtype == kBFloat16});
      check(of);
      of.length = 3;
      check_steps(of);
    }
  }
}

TEST_P(Contract, StateSpaceOnOddAndWideHeads) {
  for (const auto& [key_dim, value_dim] : {std::pair{1, 3}, {35, 131}, {128, 64}, {264, 8}}) {
    Case of = with_state_space({.dtype = key_dim < 128 ? kFloat32 : kFloat16,
                                .heads = 1,
                                .length = 19,
                                .key_dim = key_dim,
                                .value_dim = value_dim,
                                .skip = Skip::kPerChannel,
                                .gated = true});
    check(of);
    of.length = 2;
    check(of);
    check_steps(of);
  }
}

TEST_P(Contract, WeightedWrites) {
  check(with_weights({.length = 22, .key_dim = 5, .value_dim = 19, .masked = true, .rank = 2}));
  check(with_weights({.dtype = kBFloat16,
                      .key_dim = 32,
                      .value_dim = 32,
                      .key_sharing = 2,
                      .masked = true,
                      .offsets = {0, 4, 68},
                      .rank = 4}));
}

TEST_P(Contract, DividedOutputs) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    Case of = with_weights({.dtype = dtype,
                            .heads = 1,
                            .length = 35,
                            .key_dim = 32,
                            .value_dim = 32,
                            .masked = true,
                            .divided = true});
    check(of);
    of.length = 2;
    check_steps(of);
  }
}

TEST_P(Contract, StateSpaceOnOneLongHead) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    Case of = with_state_space({.dtype = dtype,
                                .heads = 1,
                                .length = 800,
                                .key_dim = 8,
                                .value_dim = 8,
                                .masked = true,
                                .skip = Skip::kPerHead,
                                .gated = true});
    check(of);
    of.offsets = {0, 3, 3, 600, 790};
    check(of);
  }
}

TEST_P(Contract, RepeatsToTheBit) {
  const Case plain{.dtype = kBFloat16, .heads = 1, .length = 600, .key_dim = 32, .value_dim = 32};
  Case gated = with_gates(plain).back();
  gated.length = 70;
  for (const Case& of : {plain, gated, with_low_rank({.dtype = kBFloat16})}) {
    Inputs inputs(of);
    EXPECT_TRUE(run(GetParam(), of, inputs) == run(GetParam(), of, inputs));
  }
}

// Wrong offsets may give any result here, but a sanitizer must see no access outside the tensors,
// and the inputs must stay as they were.
TEST_P(Contract, WrongOffsetsStayInBounds) {
  for (const DType dtype : {kFloat32, kFloat16, kBFloat16}) {
    for (const std::vector<std::int32_t>& offsets :
         {std::vector{-70, 1 << 30}, {2000, -1}, {0, 1 << 30, 1 << 30}, {0, 400, 200, 600}}) {
      const Case of{.dtype = dtype,
                    .heads = 1,
                    .length = 600,
                    .offsets = offsets,
                    .decay = dtype == kBFloat16 ? Decay::kPerToken : Decay::kNone};
      Inputs inputs(of);
      run(GetParam(), of, inputs);
      EXPECT_TRUE(inputs.value == Inputs(of).value);
    }
  }
}

TEST_P(Contract, HalfResultsRoundToNearestEven) {
  for (const DType dtype : {kFloat16, kBFloat16}) {
    // The whole range of float16; of bfloat16 the part that is clear of subnormals.
    std::vector<double> values;
    for (int bits = 0; bits < 0x7c00; bits += 31) {
      for (const int sign : {0, 0x8000}) {
        values.push_back(decode_half(dtype, sign | (dtype == kFloat16 ? bits : bits + 0x300)));
      }
    }
    for (const double scale : {1.5, 0.625}) {
      const Array out = scaled(dtype, scale, values);
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_EQ(out.get(i), decode_half(dtype, encode_half(dtype, scale * values[i])))
            << values[i];
      }
    }
  }
}

TEST_P(Contract, EluIsAccurateFarBelowZero) {
  for (const DType dtype : {kFloat32, kFloat64}) {
    const Case of{.dtype = dtype, .heads = 1, .length = 1, .key_dim = kMaxDim, .value_dim = 1};
    Inputs inputs(of);
    for (int k = 0; k < kMaxDim; ++k) {
      inputs.key.set(k, -0.08 * k);
      inputs.z.set(k, 0);
    }
    const Array z = run(GetParam(), of, inputs).z;
    for (int k = 0; k < kMaxDim; ++k) {
      ASSERT_NEAR(z.get(k) / std::exp(inputs.key.get(k)), 1, dtype == kFloat32 ? 4e-7 : 1e-15);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Contract, testing::ValuesIn(backends()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace linattn::test
