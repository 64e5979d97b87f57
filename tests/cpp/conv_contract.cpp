// What every back end must do with a Problem of the short convolution.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "contract.h"
#include "planes_of.h"
#include "pool_case.h"

namespace linattn::test {
namespace {

using enum DType;

struct ConvCase {
  DType dtype = kFloat32;
  int batch = 1;
  int length = 20;
  int channels = 8;
  int taps = 4;
  bool silu = true;
  bool (*ignores)(int token) = nullptr;  // an ignored token's x and dy hold NaN
  std::vector<std::int32_t> offsets = {};

  int sequences() const { return offsets.empty() ? batch : static_cast<int>(offsets.size()) - 1; }
  Array tokens(DType type) const { return {type, {batch, 1, length, channels}}; }
  Array state(DType type) const { return {type, {sequences(), 1, channels, taps - 1}}; }
};

struct ConvInputs {
  explicit ConvInputs(const ConvCase& of)
      : x(of.tokens(of.dtype)),
        grad_out(x),
        weight(of.dtype, {1, 1, of.channels, of.taps}),
        bias(state_dtype(of.dtype), {1, 1, of.channels, 1}),
        state(of.state(of.dtype)),
        grad_state(state),
        mask(std::size_t{1} * of.batch * of.length) {
    std::mt19937 random(1);
    std::normal_distribution normal;
    for (Array* array : {&x, &grad_out, &weight, &bias, &state, &grad_state}) {
      for (std::size_t i = 0; i < array->size(); ++i) array->set(i, normal(random));
    }
    for (int i = 0; of.ignores != nullptr && i < of.batch * of.length; ++i) {
      if (!of.ignores(i)) continue;
      mask[i] = 1;
      for (Array* array : {&x, &grad_out})
        array->set_row(i / of.length, 0, i % of.length, std::vector<double>(of.channels, NAN));
    }
  }

  Array x, grad_out, weight, bias, state, grad_state;
  std::vector<char> mask;
};

struct ConvResults {
  ConvResults(const ConvCase& of, DType dtype)
      : out(of.tokens(dtype)),
        grad_x(out),
        state(of.state(dtype)),
        grad_state(state),
        grad_weights(kFloat64, {1, 1, of.taps + 1, of.channels}) {
    for (std::size_t i = 0; i < grad_weights.size(); ++i) grad_weights.set(i, 0);
  }

  Array out, grad_x, state, grad_state;
  Array grad_weights;  // the bias's last
};

void add(Array& to, std::size_t index, double x) { to.set(index, to.get(index) + x); }

conv::Problem describe(const ConvCase& of, ConvInputs& inputs, ConvResults& results) {
  conv::Problem problem;
  problem.dtype = of.dtype;
  problem.silu = of.silu;
  problem.taps = of.taps;
  problem.channels = of.channels;
  problem.batch = of.batch;
  problem.sequences = {{}, of.sequences(), of.length};
  if (!of.offsets.empty()) problem.sequences.offsets = {of.offsets.data(), 1, false};
  if (of.ignores != nullptr)
    problem.mask = {reinterpret_cast<const bool*>(inputs.mask.data()), of.length, 1};
  problem.x = inputs.x.rows(1);
  problem.out = results.out.rows(1);
  problem.weight = planes_of(inputs.weight);
  problem.bias = planes_of(inputs.bias);
  problem.initial = planes_of(inputs.state);
  problem.final = planes_of(results.state);
  return problem;
}

ConvResults run(const Backend& backend, const ConvCase& of, ConvInputs& inputs) {
  ConvResults results(of, of.dtype);
  conv::Problem problem = describe(of, inputs, results);
  backend.convolve(problem);
  problem.backward = true;
  problem.out = {};
  problem.final = {};
  problem.grad = {inputs.grad_out.rows(1),
                  planes_of(inputs.grad_state),
                  results.grad_x.rows(1),
                  planes_of(results.grad_state),
                  {}};
  const auto count = static_cast<int>(backend.share_count(problem));
  Array shares(state_dtype(of.dtype), {count, 1, of.taps + 1, of.channels});
  problem.grad.shares = shares.rows(1);
  backend.convolve(problem);
  for (std::size_t i = 0; i < shares.size(); ++i)
    add(results.grad_weights, i % results.grad_weights.size(), shares.get(i));
  return results;
}

// The equations of conv/problem.h in float64, for one channel of one sequence.
void add_reference(const ConvCase& of, const ConvInputs& inputs, int n, int c, ConvResults& to) {
  struct Input {
    double value;
    Array* grad;
    std::size_t index;
  };
  const int before = of.taps - 1;
  const std::size_t state = (std::size_t{1} * n * of.channels + c) * before;
  std::vector<Input> e;
  e.reserve(before);
  for (int j = 0; j < before; ++j)
    e.push_back({inputs.state.get(state + j), &to.grad_state, state + j});
  const auto offset = [&](int i) { return of.offsets.empty() ? i * of.length : of.offsets[i]; };
  for (int t = offset(n); t < offset(n + 1); ++t) {
    const std::size_t index = std::size_t{1} * t * of.channels + c;
    if (inputs.mask[t] == 0) e.push_back({inputs.x.get(index), &to.grad_x, index});
  }
  const std::size_t count = e.size() - before;
  const auto weight = [&](int j) { return inputs.weight.get(std::size_t{1} * c * of.taps + j); };
  for (std::size_t i = 0; i < count; ++i) {
    double p = inputs.bias.get(c);
    for (int j = 0; j < of.taps; ++j) p += weight(j) * e[i + j].value;
    const double gate = of.silu ? 1 / (1 + std::exp(-p)) : 1;
    const double dp = inputs.grad_out.get(e[i + before].index) * (gate + p * gate * (1 - gate));
    to.out.set(e[i + before].index, p * gate);
    for (int j = 0; j <= of.taps; ++j) {
      if (j < of.taps) add(*e[i + j].grad, e[i + j].index, dp * weight(j));
      add(to.grad_weights, std::size_t{1} * j * of.channels + c,
          j < of.taps ? dp * e[i + j].value : dp);
    }
  }
  for (int j = 0; j < before; ++j) {
    to.state.set(state + j, e[count + j].value);
    add(*e[count + j].grad, e[count + j].index, inputs.grad_state.get(state + j));
  }
}

ConvResults run_reference(const ConvCase& of, const ConvInputs& inputs) {
  ConvResults results(of, kFloat64);
  for (Array* array : {&results.out, &results.grad_x, &results.grad_state}) {
    for (std::size_t i = 0; i < array->size(); ++i) array->set(i, 0);
  }
  for (int n = 0; n < of.sequences(); ++n) {
    for (int c = 0; c < of.channels; ++c) add_reference(of, inputs, n, c, results);
  }
  return results;
}

class ConvContract : public testing::TestWithParam<Backend> {
 protected:
  static void check(const ConvCase& of) {
    SCOPED_TRACE(testing::Message() << "dtype " << int(of.dtype) << ", T " << of.length << ", C "
                                    << of.channels << ", W " << of.taps);
    ConvInputs inputs(of);
    const ConvResults actual = run(GetParam(), of, inputs);
    const ConvResults expected = run_reference(of, inputs);
    const auto expect_within = [&](const char* name, Array ConvResults::* result, double bound) {
      EXPECT_LE(distance(actual.*result, expected.*result), bound * norm_of(expected.*result))
          << name;
    };
    expect_within("out", &ConvResults::out, bound_of(of.dtype));
    expect_within("state", &ConvResults::state, 0);
    expect_within("grad_x", &ConvResults::grad_x, bound_of(of.dtype));
    expect_within("grad_state", &ConvResults::grad_state, bound_of(of.dtype));
    expect_within("grad_weights", &ConvResults::grad_weights, bound_of(state_dtype(of.dtype)));
  }
};

TEST_P(ConvContract, DTypesAndTaps) {
  for (const DType dtype : {kFloat32, kFloat64, kBFloat16, kFloat16}) {
    for (int taps = 1; taps <= conv::kMaxTaps; ++taps)
      check({.dtype = dtype, .batch = 2, .length = 270, .taps = taps, .silu = taps != 3});
  }
}

TEST_P(ConvContract, LengthsAndChannels) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const int length : {0, 1, 2, 3, 7, 48, 49, 256, 257, 259}) check({dtype, 1, length});
    for (const int channels : {0, 1, 3, 60, 257, 513, 1028}) check({dtype, 2, 9, channels});
  }
}

TEST_P(ConvContract, IgnoredTokensAreAbsent) {
  using Ignores = bool (*)(int);
  for (const Ignores ignores : std::initializer_list<Ignores>{
           [](int t) { return t % 3 == 0; },
           [](int t) { return t < 530; },
           [](int t) { return t > 40; },
           [](int t) { return t % 270 != 5; },
           [](int t) { return t > 1 && t < 590; },
           [](int /*t*/) { return true; },
       }) {
    for (const int taps : {2, 4, 7}) check({.length = 600, .taps = taps, .ignores = ignores});
  }
}

TEST_P(ConvContract, PackedSequences) {
  for (const std::vector<std::int32_t>& offsets :
       {std::vector{0}, {0, 5, 5, 9}, {0, 1, 2, 300, 301, 600}, {0, 257, 290}}) {
    for (const int channels : {3, 8}) {
      check({.length = 600,
             .channels = channels,
             .ignores = [](int t) { return t % 7 == 3; },
             .offsets = offsets});
    }
  }
}

// The kernels check neither offsets nor slots. A sanitizer must see no access out of bounds.
TEST_P(ConvContract, WrongOffsetsStayInBounds) {
  for (const std::vector<std::int32_t>& offsets :
       {std::vector{-70, 1 << 30}, {2000, -1}, {0, 1 << 30, 1 << 30}, {30, 40}}) {
    const ConvCase of{.length = 600, .offsets = offsets};
    ConvInputs inputs(of);
    run(GetParam(), of, inputs);
    EXPECT_TRUE(inputs.x == ConvInputs(of).x);
  }
}

TEST_P(ConvContract, AStepSkipsSlotsOutsideThePool) {
  for (const DType dtype : {kFloat32, kBFloat16}) {
    for (const int channels : {8, 80}) {  // the CPU has a kernel for whole vectors
      const ConvCase of{.dtype = dtype, .batch = 3, .length = 1, .channels = channels};
      ConvInputs inputs(of);
      const ConvResults plain = run(GetParam(), of, inputs);
      ConvResults results(of, of.dtype);
      results.state = inputs.state;
      conv::Problem problem = describe(of, inputs, results);
      const std::array<std::int32_t, 3> slots{-7, 1, 3};
      problem.pool = {{slots.data(), 1, false}, 3};
      problem.initial = problem.final;
      GetParam().convolve(problem);
      for (int b = 0; b < 3; ++b) {
        EXPECT_EQ(results.out.row(b, 0, 0),
                  b == 1 ? plain.out.row(b, 0, 0) : std::vector<double>(of.channels));
        EXPECT_EQ(results.state.row(b, 0, 5), (b == 1 ? plain.state : inputs.state).row(b, 0, 5));
      }
    }
  }
}

// The states' rows are the last inputs, whichever kernel stores them.
TEST_P(ConvContract, AStepServesAPool) {
  const auto serve = [](ConvCase of, DType stored, bool keeps_oldest, const PoolCase& served) {
    served.shape(of);
    ConvInputs inputs(of);
    const int kept = of.taps - (keeps_oldest ? 0 : 1);
    Array pool(stored, {PoolCase::kRows, 1, of.channels, kept});
    for (std::size_t i = 0; i < pool.size(); ++i) pool.set(i, std::sin(i));
    Array expected = pool;
    for (int n = 0; n < of.sequences(); ++n) {
      const PoolRows rows = served.rows_of(n);
      for (int c = 0; c < of.channels && !rows.is_skipped; ++c) {
        auto e = rows.read == kNoRow ? std::vector<double>(kept) : pool.row(int(rows.read), 0, c);
        inputs.state.set_row(n, 0, c, {e.end() - (of.taps - 1), e.end()});
        for (int i = 0;; ++i) {
          const std::vector<double> last(e.end() - kept, e.end());
          if (rows.snapshot != kNoRow && i == rows.snapshot_at)
            expected.set_row(int(rows.snapshot), 0, c, last);
          if (i == rows.tokens) {
            if (rows.written != kNoRow) expected.set_row(int(rows.written), 0, c, last);
            break;
          }
          const int t = served.offsets[n] + i;
          if (inputs.mask[t] == 0) e.push_back(inputs.x.get(t * of.channels + c));
        }
      }
    }
    ConvResults whole(of, of.dtype);
    GetParam().convolve(describe(of, inputs, whole));
    served.clear_skipped(whole.out);

    ConvResults results(of, of.dtype);
    conv::Problem problem = describe(of, inputs, results);
    problem.pool = served.pool();
    problem.initial = problem.final = planes_of(pool);
    problem.keeps_oldest = keeps_oldest;
    GetParam().convolve(problem);
    EXPECT_EQ(distance(pool, expected), 0);
    EXPECT_TRUE(!problem.pool.needs_outputs() || distance(results.out, whole.out) == 0);
  };
  // The long sequence begins with a whole segment that is ignored.
  const auto ignores = [](int t) { return t % 7 == 3 || (t > 20 && t < 300); };
  for (const PoolCase::Use use : PoolCase::kUses) {
    for (const PoolCase& served : {PoolCase(use), PoolCase(use).evened(3)}) {
      SCOPED_TRACE(testing::Message() << "use " << int(use) << ", even " << served.is_even);
      for (const bool keeps_oldest : {false, true}) {
        serve({.channels = 16}, keeps_oldest ? kFloat32 : kBFloat16, keeps_oldest, served);
        serve({.dtype = kBFloat16, .channels = 16, .ignores = ignores}, kBFloat16, keeps_oldest,
              served);
        serve({.channels = 4, .taps = 2, .ignores = ignores}, kFloat16, keeps_oldest, served);
        serve({.channels = 3, .taps = 8}, kFloat32, keeps_oldest, served);
      }
      serve({.channels = 4, .taps = 1}, kFloat32, true, served);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, ConvContract, testing::ValuesIn(backends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace linattn::test
