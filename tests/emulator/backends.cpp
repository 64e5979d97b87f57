// Puts the emulated CUDA back end under the contract, and tests what only a launch can get wrong.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/attention/backend.h"
#include "cuda/attention/gated/saved.h"
#include "cuda/attention/general/placement.h"
#include "cuda/conv/backend.h"
#include "cuda/indices/backend.h"
#include "cuda/norm/backend.h"
#include "cuda/scan/backend.h"
#include "cuda/window/backend.h"
#include "emulated.h"

namespace linattn::test {
namespace {

using emulator::Settings;

std::int64_t saved_bytes(const Problem& problem) {
  using namespace cuda::attention;
  if (!gated::can_save(problem) || kernels_for(problem) != Kernels::kGated) return 0;
  return gated::saved_bytes<std::int64_t>(problem, std::max<std::int64_t>(problem.key_length, 1),
                                          problem.offsets ? problem.sequences : 1,
                                          bool(problem.initial.kv));
}

// Gives attention its offsets as an operator does. Wrong ones would make blocks share tokens.
Backend screening(Backend backend) {
  backend.attend = [attend = backend.attend](Problem problem) {
    std::vector<std::int64_t> screened(problem.sequences + 2);
    if (problem.offsets) {
      cuda::indices::screen_offsets(problem.key_sequences(), {},
                                    {screened.data(), &screened.back()}, nullptr);
      problem.offsets = {screened.data(), 1, true};
    }
    attend(problem);
  };
  return backend;
}

cuda::indices::Target target_of(std::vector<float>& x, std::int64_t rows) {
  const std::int64_t width = std::ssize(x) / rows;
  return {reinterpret_cast<std::byte*>(x.data()), {rows, width, 1, 1}, {4 * width, 4}, 4};
}

TEST(Indices, OneWrongOffsetAmongManySpoilsTheResults) {
  emulator::settings = {};
  for (const int wrong : {-1, 0, 256, 300, 600}) {
    std::vector<std::int32_t> offsets(601);
    std::iota(offsets.begin(), offsets.end(), 0);
    std::vector<std::int64_t> expected(offsets.begin(), offsets.end());
    if (wrong >= 0) {
      offsets[wrong] += wrong % 600 == 0 ? 1 : -2;
      std::ranges::fill(expected, 0);
    }
    expected.push_back(wrong >= 0 ? 1 : 0);
    std::vector<std::int64_t> screened(602);
    std::vector<float> result(5000);
    cuda::indices::screen_offsets({{offsets.data(), 1, false}, 600, 600}, {},
                                  {screened.data(), &screened.back()}, nullptr);
    cuda::indices::spoil_results(&screened.back(), {{target_of(result, 5)}, 1}, nullptr);
    EXPECT_EQ(screened, expected);
    EXPECT_EQ(std::ranges::count(result, 0.0F), wrong >= 0 ? 0 : 5000);
  }
}

TEST(Indices, WrongSlotsSpoilTheirRowsAlone) {
  emulator::settings = {};
  std::vector<std::int32_t> slots(100);
  std::iota(slots.begin(), slots.end(), 0);
  slots[1] = slots[2] = -1;
  slots[40] = slots[99] = 7;
  slots[50] = 100;
  std::vector<float> out(300);
  std::vector<float> state(7000);
  cuda::indices::spoil_step({.sequences = {{}, 100, 1},
                             .pool = {{slots.data(), 1, false}, 100},
                             .out = target_of(out, 100),
                             .state = {{target_of(state, 100)}, 1}},
                            nullptr);
  for (int i = 0; i < 300; ++i)
    EXPECT_EQ(std::isnan(out[i]), i / 3 == 7 || i / 3 == 40 || i / 3 == 50 || i / 3 == 99) << i;
  for (int i = 0; i < 7000; ++i) EXPECT_EQ(std::isnan(state[i]), i / 70 == 7) << i;
}

TEST(Launch, TheOrderOfBlocksAndWarpsChangesNoBit) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const Case of{
        .dtype = dtype, .heads = 1, .length = 800, .masked = true, .offsets = {0, 9, 790}};
    Inputs inputs(of);
    EXPECT_TRUE(run(emulated("", {}), of, inputs) ==
                run(emulated("", {.reverse = true}), of, inputs));
  }
}

// Only one warp finds the small features, and all must take the path for them.
TEST(Launch, ASmallFloat16FeatureReachesTheWholeBlock) {
  for (const int size : {16, 72}) {
    const Case of{.dtype = DType::kFloat16, .heads = 1, .length = 150, .key_dim = size};
    Inputs inputs(of);
    inputs.query.set_row(0, 0, 70, std::vector<double>(size, -20));
    inputs.key.set_row(0, 0, 140, std::vector<double>(size, -20));
    const Results results = run(emulated("", {}), of, inputs);
    EXPECT_NE(results.out.row(0, 0, 70), std::vector<double>(of.value_dim));
    EXPECT_TRUE(results == run(emulated("", {.reverse = true}), of, inputs));
  }
}

TEST(Launch, MoreHeadsThanTheSecondGridAxisHolds) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const Case of{.dtype = dtype,
                  .batch = 10923,
                  .heads = 6,
                  .length = 2,
                  .key_dim = 8,
                  .value_dim = 8,
                  .causal = false};
    Inputs inputs(of);
    const Results results = run(emulated("", {.last_blocks = 2}), of, inputs);
    Case last = of;
    last.batch = last.heads = 1;
    Inputs alone(last);
    for (const auto tensor : {&Inputs::query, &Inputs::key, &Inputs::value, &Inputs::grad_out}) {
      for (int t = 0; t < 2; ++t)
        (alone.*tensor).set_row(0, 0, t, (inputs.*tensor).row(10922, 5, t));
    }
    const Results expected = run(emulated("", {}), last, alone);
    for (const auto tensor :
         {&Results::out, &Results::grad_query, &Results::grad_key, &Results::grad_value}) {
      EXPECT_EQ((results.*tensor).row(10922, 5, 1), (expected.*tensor).row(0, 0, 1));
    }
  }
}

TEST(Launch, ScratchBeyondSharedMemoryChangesNoBit) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    const Case plain{
        .dtype = dtype, .batch = 2, .heads = 3, .length = 20, .key_dim = 40, .value_dim = 40};
    Case delta = plain;
    delta.feature_map = FeatureMap::kL2Norm;
    delta.normalize = false;
    delta.decay = Decay::kPerChannel;
    delta.delta = true;
    for (const Case& of : {plain, delta}) {
      Inputs inputs(of);
      const Results expected = run(emulated("", {.multiprocessors = 1}), of, inputs);
      // Room for no panel, for two, for all but the state, and for the operands and the state.
      for (const int elements : {1200, 2600, 4400, 5600}) {
        const int bytes = elements * size_of(dtype);
        EXPECT_TRUE(run(emulated("", {.multiprocessors = 1, .shared_bytes = bytes}), of, inputs) ==
                    expected);
      }
    }
  }
}

TEST(Launch, TheGeneralKernelFitsAConsumerCard) {
  Problem problem;
  problem.backward = true;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    for (int size = 1; size <= kMaxDim; ++size) {
      problem.dtype = dtype;
      problem.key_dim = problem.value_dim = problem.log_decay.width = size;
      const auto placement = cuda::attention::place(problem, {132, 227 << 10});
      EXPECT_LE(placement.shared_bytes, 99 << 10) << size;
      EXPECT_TRUE(size > 64 || placement.global_bytes == 0) << size;
    }
  }
}

TEST(Launch, TokensBeforeTheFirstOffsetAreZero) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const Case of{.dtype = dtype, .heads = 1, .length = 30, .key_dim = 20, .offsets = {10, 20}};
    Inputs inputs(of);
    const Results results = run(emulated("", {}), of, inputs);
    for (const int token : {0, 9, 20, 29}) {
      EXPECT_EQ(results.out.row(0, 0, token), std::vector<double>(of.value_dim));
      EXPECT_EQ(results.grad_key.row(0, 0, token), std::vector<double>(of.key_dim));
    }
  }
}

TEST(Launch, AnOldCardIsRefused) {
  const Case of;
  Inputs inputs(of);
  for (const auto call : {run, run_steps}) {
    try {
      call(emulated("", {.compute_major = 7}), of, inputs);
      ADD_FAILURE();
    } catch (const std::runtime_error& error) {
      EXPECT_STREQ(error.what(),
                   "linattn needs a GPU of compute capability 8.0 (Ampere) or newer, got 7.0");
    }
  }
}

TEST(Launch, GatesTakeTheGatedKernels) {
  using enum cuda::attention::Kernels;
  Problem problem;
  problem.dtype = DType::kBFloat16;
  problem.key_dim = problem.value_dim = 64;
  for (const int decays : {0, 1, 64}) {
    for (const int betas : {0, 1}) {
      problem.log_decay.width = decays;
      problem.beta.width = betas;
      EXPECT_EQ(cuda::attention::kernels_for(problem), decays + betas > 0 ? kGated : kFused);
    }
  }
}

TEST(Launch, HalfPrecisionHeadsUpTo256TakeTensorCores) {
  using enum cuda::attention::Kernels;
  Problem problem;
  problem.value_dim = 64;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const auto& [size, kernels] : {std::pair{8, kFused},
                                        {128, kFused},
                                        {20, kGated},
                                        {153, kGated},
                                        {256, kGated},
                                        {264, kGeneral}}) {
      problem.dtype = dtype;
      problem.key_dim = size;
      EXPECT_EQ(cuda::attention::kernels_for(problem),
                dtype == DType::kFloat32 ? kGeneral : kernels);
    }
  }
}

TEST(Launch, TheDeltaRuleOnTinyKeysRoundsNoOperand) {
  using enum cuda::attention::Kernels;
  Problem problem;
  problem.dtype = DType::kBFloat16;
  problem.value_dim = 16;
  problem.beta.width = 1;
  for (problem.key_dim = 1; problem.key_dim <= 4; ++problem.key_dim)
    EXPECT_EQ(cuda::attention::kernels_for(problem), problem.key_dim < 4 ? kGeneral : kGated);
}

TEST(Launch, TheWindowOfAModelTakesTensorCores) {
  window::Problem problem;
  problem.value.width = 64;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const int width : {8, 20, 80, 128, 136}) {
      problem.dtype = dtype;
      problem.key.width = width;
      EXPECT_EQ(cuda::window::fits_tensor_cores(problem),
                dtype != DType::kFloat32 && width != 20 && width != 136);
    }
  }
}

TEST(Launch, TheConvolutionOfAModelTakesPacks) {
  conv::Problem model{};
  model.dtype = DType::kBFloat16;
  model.taps = 4;
  model.channels = 1792;
  model.x.row_stride = 6704;  // a slice of Mamba-2's projection
  EXPECT_TRUE(cuda::conv::takes_packs(model));
  model.x.row_stride += 2;
  EXPECT_FALSE(cuda::conv::takes_packs(model));
}

}  // namespace

Backend emulated(const char* name, Settings card) {
  const auto attend = [=](const Problem& problem) {
    emulator::settings = card;
    std::vector<std::byte> workspace(cuda::attention::workspace_bytes(problem), std::byte{0xff});
    cuda::attention::attend(problem, workspace.data(), nullptr);
  };
  const auto step = [=](const Problem& problem) {
    emulator::settings = card;
    cuda::attention::step(problem, nullptr);
  };
  const auto skip_shares = [=](const Problem& problem) {
    emulator::settings = card;
    return cuda::attention::skip_shares(problem);
  };
  const auto finish_raw_gates = [=](const Problem& problem,
                                    const attention::RawGateTotals& totals) {
    emulator::settings = card;
    std::vector<std::byte> workspace(cuda::attention::workspace_bytes(problem), std::byte{0xff});
    cuda::attention::finish_raw_gates(problem, totals, workspace.data(), nullptr);
  };
  const auto convolve = [=](const conv::Problem& problem) {
    emulator::settings = card;
    cuda::conv::convolve(problem, nullptr);
  };
  const auto share_count = [=](const conv::Problem& problem) {
    emulator::settings = card;
    return cuda::conv::share_count(problem);
  };
  const auto plan_scan = [=](const scan::Problem& problem) {
    emulator::settings = card;
    return cuda::scan::plan_for(problem);
  };
  const auto run_scan = [=](const scan::Problem& problem, const scan::Plan& plan) {
    emulator::settings = card;
    cuda::scan::run(problem, plan, nullptr);
  };
  const auto window_pass = [=](const window::Problem& problem, window::Pass pass) {
    emulator::settings = card;
    cuda::window::run(problem, pass, nullptr);
  };
  const auto window_gather = [=](const window::Gather& gather) {
    emulator::settings = card;
    cuda::window::run(gather, nullptr);
  };
  const auto normalize = [=](const norm::Problem& problem) {
    emulator::settings = card;
    cuda::norm::normalize(problem, nullptr);
  };
  const auto norm_shares = [=](const norm::Problem& problem) {
    emulator::settings = card;
    return cuda::norm::share_count(problem);
  };
  const NormBackend norm{normalize, norm_shares, true};
  const auto summed_heads = [=](const Problem& problem) {
    emulator::settings = card;
    return cuda::attention::summed_heads(problem);
  };
  return {name,          attend,      step,        skip_shares, finish_raw_gates,
          convolve,      share_count, plan_scan,   run_scan,    window_pass,
          window_gather, norm,        saved_bytes, summed_heads};
}

Backend recomputing(Backend backend) {
  backend.saved_bytes = nullptr;
  return backend;
}

std::vector<Backend> backends() {
  constexpr Settings kSmall{
      .reverse = true, .multiprocessors = 1, .shared_bytes = 99 << 10, .compute_major = 8};
  return {screening(emulated("h100", {})),
          screening(recomputing(emulated("small_card_reversed", kSmall)))};
}

}  // namespace linattn::test
