// The launches and the memory that the gated kernels take at the sizes of real models. No block
// runs, so the tensors need no memory.
#include <gtest/gtest.h>

#include "cuda/attention/backend.h"
#include "cuda/attention/gated/plan.h"
#include "emulated.h"

namespace linattn::test {
namespace {

using cuda::attention::gated::plan_segments;

struct Model {
  const char* name;
  Case call;
  bool is_split = false;
  double training_memory = 4;  // the most, as a multiple of the query, the key and the value
};

void PrintTo(const Model& model, std::ostream* out) { *out << model.name; }

std::vector<Model> models() {
  const Case token{.dtype = DType::kBFloat16,
                   .batch = 4,
                   .heads = 16,
                   .length = 8192,
                   .key_dim = 128,
                   .value_dim = 128,
                   .feature_map = FeatureMap::kIdentity,
                   .normalize = false,
                   .decay = Decay::kPerToken};
  const auto changed = [](Case of, auto change) {
    change(of);
    return of;
  };
  const auto sized = [](Case of, int batch, int heads, int length, int sharing = 1) {
    std::tie(of.batch, of.heads, of.length) = std::tie(batch, heads, length);
    of.query_sharing = of.key_sharing = sharing;
    return of;
  };
  const auto by_channel = [](Case& of) { of.decay = Decay::kPerChannel; };
  const Case delta = changed(token, [](Case& of) {
    of.feature_map = FeatureMap::kL2Norm;
    of.delta = true;
  });
  const Case mamba = changed(with_state_space(token), [](Case& of) {
    of.decay = Decay::kNone;
    of.value_dim = 64;
  });
  const Case long_delta = sized(delta, 1, 16, 32768);
  return {{"token", token},
          {"channel", changed(token, by_channel)},
          {"delta", delta},
          {"float16", changed(delta, [](Case& of) { of.dtype = DType::kFloat16; })},
          {"kda", changed(delta, by_channel)},
          {"rwkv7", with_low_rank(token)},
          {"ssd", sized(mamba, 4, 32, 8192, 32)},
          // Its value heads take as much as any, but its query and key are half as large.
          {"qwen", sized(delta, 1, 32, 8192, 2), true, 5.6},
          {"long", long_delta, true},
          {"few_heads", sized(delta, 1, 4, 65536), true},
          {"packed", changed(long_delta, [](Case& of) { of.offsets.resize(17); }), true}};
}

class Costs : public testing::TestWithParam<Model> {
 protected:
  void SetUp() override { emulator::settings = {.last_blocks = 0}; }
  void TearDown() override { emulator::settings = {}; }

  Problem inference() {
    const Case& of = GetParam().call;
    Problem problem;
    problem.dtype = of.dtype;
    problem.feature_map = of.feature_map;
    problem.normalize = of.normalize;
    problem.batch = of.batch;
    problem.sequences = of.sequences();
    problem.query_length = problem.key_length = of.length;
    problem.heads = of.heads;
    problem.key_dim = of.key_dim;
    problem.value_dim = of.value_dim;
    problem.query = problem.key = {.data = &memory_, .sharing = of.key_sharing};
    problem.value = problem.out = present();
    if (!of.offsets.empty()) problem.offsets = {of.offsets.data(), 1, false};
    if (of.decay_width() > 0) problem.log_decay = {present(), DType::kFloat32, of.decay_width()};
    if (of.delta) problem.beta = {present(), DType::kFloat32, 1};
    if (of.low_rank) problem.low_rank = {present(), present()};
    if (of.state_space) problem.state_space.dt = {present(), of.dtype, 1};
    return problem;
  }

  // RWKV-7's operator has no result in which to save.
  Problem forward() {
    Problem problem = inference();
    if (!problem.low_rank) problem.saved = present();
    return problem;
  }

  Problem backward() {
    Problem problem = forward();
    problem.backward = true;
    auto& grad = problem.grad;
    grad.out = grad.value = grad.log_decay = present();
    grad.query = grad.key = {.data = &memory_, .sharing = cuda::attention::summed_heads(problem)};
    return problem;
  }

  // Of a tensor with these heads and this width, in the tokens' dtype.
  static std::int64_t token_bytes(int heads, int width) {
    const Case& of = GetParam().call;
    return std::int64_t{of.batch} * of.length * heads * width * size_of(of.dtype);
  }

  static std::int64_t input_bytes() {
    const Case& of = GetParam().call;
    return 2 * token_bytes(of.heads / of.key_sharing, of.key_dim) +
           token_bytes(of.heads, of.value_dim);
  }

  Rows present() { return {.data = &memory_}; }

 private:
  std::byte memory_{};
};

TEST_P(Costs, FewHeadsAreSplit) {
  EXPECT_EQ(plan_segments(inference(), cuda::current_device()).have_carries(), GetParam().is_split);
}

TEST_P(Costs, APassTakesAtMostEightLaunches) {
  for (const Problem& problem : {inference(), forward(), backward()}) {
    const std::uint64_t before = emulator::launch_count;
    cuda::attention::attend(problem, present().data, nullptr);
    const int checks_of_offsets = problem.offsets ? 2 : 0;
    const int sums_of_heads =
        problem.backward && problem.grad.key.sharing < problem.key.sharing ? 2 : 0;
    EXPECT_LE(emulator::launch_count - before + checks_of_offsets + sums_of_heads, 8);
  }
}

TEST_P(Costs, TwoBillionTokensInARowAreRefused) {
  Problem problem = inference();
  problem.query_length = problem.key_length = std::int64_t{1} << 31;
  EXPECT_THROW(cuda::attention::workspace_bytes(problem), std::invalid_argument);
}

// A summary is a state and a transition in float32. Each of the workspace's parts is aligned.
TEST_P(Costs, ACallWithoutGradientsKeepsOnlyCarries) {
  const Problem problem = inference();
  const std::int64_t summaries = plan_segments(problem, cuda::current_device()).summaries();
  const std::int64_t summary =
      std::int64_t{4} * problem.key_dim * (problem.value_dim + problem.key_dim);
  const std::int64_t bytes = cuda::attention::workspace_bytes(problem);
  EXPECT_LE(bytes, summaries * (problem.heads * summary + 1024));
  EXPECT_LE(bytes, input_bytes() / 4);
}

TEST_P(Costs, TrainingTakesAFewTimesTheInputs) {
  const Problem problem = backward();
  const std::int64_t saved =
      problem.saved ? problem.batch * problem.heads * emulated("", {}).saved_bytes(problem) : 0;
  const int parts = problem.heads / problem.grad.key.sharing;
  const std::int64_t unsummed =
      problem.grad.key.sharing < problem.key.sharing ? 2 * token_bytes(parts, problem.key_dim) : 0;
  const std::int64_t bytes = saved + cuda::attention::workspace_bytes(problem) + unsummed;
  EXPECT_LE(static_cast<double>(bytes) / static_cast<double>(input_bytes()),
            GetParam().training_memory);
}

INSTANTIATE_TEST_SUITE_P(, Costs, testing::ValuesIn(models()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace linattn::test
