// The gated kernels on calls that are cut into segments. The tests choose the cuts, since the
// planner splits only long calls.
#include <gtest/gtest.h>

#include <cmath>

#include "cuda/attention/gated/passes.h"
#include "cuda/attention/work.h"
#include "emulated.h"

namespace linattn::test {
namespace {

namespace gated = cuda::attention::gated;

// Neither the order of the threads nor a second forward sweep may change a bit.
void check(const Case& of, Inputs& inputs, Cuts cuts) {
  const Results results = run(cutting(cuts, false), of, inputs);
  expect_within_bounds(of, inputs, results);
  EXPECT_TRUE(results == run(recomputing(cutting(cuts, true)), of, inputs));
}

// Replaces each entry x of a token's row with change(x, token). Ignored tokens keep their NaN.
template <class Change>
void change_tokens(Array& array, Change change) {
  const auto [batch, heads, tokens, width] = array.shape();
  for (std::size_t i = 0; i < array.size(); ++i) {
    if (!std::isnan(array.get(i)))
      array.set(i, change(array.get(i), static_cast<int>(i / width % tokens)));
  }
}

Case bare(Case of) {
  of.feature_map = FeatureMap::kIdentity;
  of.normalize = false;
  return of;
}

Case gated_delta(Case of) {
  of.feature_map = FeatureMap::kL2Norm;
  of.normalize = false;
  of.decay = Decay::kPerToken;
  of.delta = true;
  return of;
}

}  // namespace

Backend cutting(Cuts cuts, bool reverse) {
  // With one multiprocessor, a block sums the gradients of all heads that share a key.
  const emulator::Settings card{.reverse = reverse, .multiprocessors = 1};
  const gated::Planner plan = [=](const Problem& problem, const cuda::Device& /*device*/) {
    const std::int64_t stretch =
        ceil_div<std::int64_t>(problem.batch * problem.key_length, cuts.segments * cuts.stretches);
    return gated::Segments{cuts.segments, cuts.stretches, stretch, gated::format_of(problem).span(),
                           cuts.block_tiles};
  };
  Backend backend = emulated("", card);
  backend.attend = [=](const Problem& problem) {
    emulator::settings = card;
    const cuda::Device device = cuda::current_device();
    std::vector<std::byte> workspace(gated::workspace_bytes(problem, device, plan),
                                     std::byte{0xff});
    gated::attend(problem, device, workspace.data(), nullptr, plan);
    if (problem.offsets) cuda::attention::launch_clear_tail(problem, device, nullptr);
  };
  return backend;
}

Inputs lasting_inputs(const Case& of) {
  Inputs inputs(of);
  change_tokens(inputs.log_decay, [](double g, int) { return std::isinf(g) ? 0 : g / 20; });
  for (Array* array : {&inputs.beta, &inputs.b, &inputs.rate})
    change_tokens(*array, [](double x, int) { return x / 10; });
  return inputs;
}

namespace {

// The first cut falls on two empty sequences, and the others inside the next one.
TEST(Cuts, EveryRuleCarriesItsStateInsidePackedSequences) {
  const Case packed = bare({.dtype = DType::kBFloat16,
                            .heads = 1,
                            .length = 280,
                            .masked = true,
                            .offsets = {0, 0, 70, 70, 70, 275, 275}});
  std::vector<Case> cases = with_gates(packed);
  cases.push_back(with_state_space(packed));
  cases.back().gated = true;
  for (const Case& of : cases) {
    Inputs inputs = lasting_inputs(of);
    check(of, inputs, {4, 1});
  }
}

TEST(Cuts, ANormalisedCallCarriesZToo) {
  Case of{.dtype = DType::kBFloat16,
          .heads = 1,
          .length = 200,
          .masked = true,
          .offsets = {0, 10, 200}};
  of.decay = Decay::kPerChannel;
  Inputs inputs = lasting_inputs(of);
  check(of, inputs, {3, 1});
}

// The middle segment ends one row and starts the next.
TEST(Cuts, SegmentsOfSeveralStretchesCrossTheRowsOfABatch) {
  const Case rows{.dtype = DType::kFloat16, .batch = 2, .heads = 1, .length = 200, .key_dim = 8};
  for (const Case& of : {gated_delta(rows), with_low_rank(rows)}) {
    Inputs inputs = lasting_inputs(of);
    check(of, inputs, {3, 2});
  }
}

// Both the state and its transition take two blocks.
TEST(Cuts, WideHeadsThatShareTheirKeys) {
  const Case of = gated_delta({.dtype = DType::kBFloat16,
                               .length = 200,
                               .key_dim = 72,
                               .value_dim = 72,
                               .query_sharing = 2,
                               .key_sharing = 2,
                               .offsets = {0, 195}});
  Inputs inputs = lasting_inputs(of);
  check(of, inputs, {3, 1});
}

TEST(Cuts, BlocksOfHalfAsManyColumnsChangeNoBit) {
  Case of = gated_delta({.dtype = DType::kBFloat16, .heads = 1, .length = 70, .value_dim = 72});
  of.decay = Decay::kPerChannel;
  Inputs inputs = lasting_inputs(of);
  const Results results = run(cutting({1, 1, 2}, false), of, inputs);
  expect_within_bounds(of, inputs, results);
  EXPECT_TRUE(results == run(cutting({1, 1}, false), of, inputs));
}

TEST(Cuts, SegmentsPastTheLastSequenceAreIdle) {
  const Case of =
      gated_delta({.dtype = DType::kBFloat16, .heads = 1, .length = 400, .offsets = {0, 90, 90}});
  Inputs inputs = lasting_inputs(of);
  check(of, inputs, {5, 1});
}

// The strong gates lie well before and after the cut, so that the carries are not empty.
TEST(Cuts, ACarryLeavesOutOnlyWhatIsForgotten) {
  const Case delta = gated_delta({.dtype = DType::kBFloat16, .heads = 1, .length = 512});
  Case additive = bare(delta);
  additive.delta = false;
  for (const Case& of : {delta, additive}) {
    Inputs inputs = lasting_inputs(of);
    change_tokens(inputs.log_decay,
                  [](double g, int t) { return t / 8 == 20 || t / 8 == 44 ? -15 : g; });
    check(of, inputs, {2, 2});
  }
}

// The state grows twentyfold in the second segment, and shrinks again in the third.
TEST(Cuts, ATransitionThatExpandsIsSweptThrough) {
  const Case head{.dtype = DType::kBFloat16, .heads = 1, .length = 256};
  for (const Case& of : {gated_delta(head), with_low_rank(head)}) {
    Inputs inputs = lasting_inputs(of);
    change_tokens(inputs.log_decay, [](double g, int t) {
      return t / 64 == 1 ? 0.05 : t / 64 == 2 ? -0.05 : g;
    });
    check(of, inputs, {4, 1});
  }
}

}  // namespace
}  // namespace linattn::test
