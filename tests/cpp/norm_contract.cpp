// What every back end must do with a Problem of the gated norm.
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "contract.h"

namespace linattn::test {
namespace {

using enum DType;

// x is [2, 3, length, C]. The gate is stored as [2, length, 3, C], so no dimensions merge.
struct NormCase {
  DType dtype = kFloat32;
  DType gate_dtype = dtype;
  int length = 3;
  int groups = 1;
  int group_size = 8;
  bool silu = true;
  bool gate_first = false;
  bool is_bare = false;  // without a gate and a weight

  int channels() const { return groups * group_size; }
  Array tokens(DType type) const { return {type, {2, 3, length, channels()}}; }
  Array weights(DType type) const { return {type, {1, 1, 1, channels()}}; }
};

constexpr double kEps = 0.25;

struct NormInputs {
  explicit NormInputs(const NormCase& of)
      : x(of.tokens(of.dtype)),
        gate(of.gate_dtype, {2, of.length, 3, of.channels()}),
        weight(of.weights(of.gate_dtype)),
        grad_out(x) {
    std::mt19937 random(1);
    std::normal_distribution normal;
    for (Array* array : {&x, &gate, &weight, &grad_out}) {
      for (std::size_t i = 0; i < array->size(); ++i) array->set(i, 2 * normal(random));
    }
  }

  Array x, gate, weight, grad_out;
};

struct NormResults {
  NormResults(const NormCase& of, DType dtype, DType gate_dtype)
      : out(of.tokens(dtype)),
        grad_x(out),
        grad_gate(of.tokens(gate_dtype)),
        grad_weight(of.weights(gate_dtype)) {}

  Array out, grad_x, grad_gate, grad_weight;
};

// The chain rule, step by step, on the group that starts at element `first` of x.
void exact_group(const NormCase& of, const NormInputs& in, int first, NormResults& to) {
  const int row = first / of.channels();
  const int gate_row =
      (row / (3 * of.length) * of.length + row % of.length) * 3 + row / of.length % 3;
  const int channel = first % of.channels();
  struct Channel {
    double x, factor = 1, slope = 0, weight = 1, normed = 0, grad_unit = 0;
  };
  std::vector<Channel> all;
  double mean_square = kEps;
  for (int c = 0; c < of.group_size; ++c) {
    Channel& at = all.emplace_back(Channel{in.x.get(first + c)});
    if (!of.is_bare) {
      const double p = in.gate.get(gate_row * of.channels() + channel + c);
      const double s = 1 / (1 + std::exp(-p));
      at.factor = of.silu ? p * s : s;
      at.slope = of.silu ? s + p * s * (1 - s) : s * (1 - s);
      at.weight = in.weight.get(channel + c);
    }
    at.normed = of.gate_first ? at.x * at.factor : at.x;
    at.grad_unit = in.grad_out.get(first + c) * at.weight * (of.gate_first ? 1 : at.factor);
    mean_square += at.normed * at.normed / of.group_size;
  }
  const double rms = std::sqrt(mean_square);
  double along = 0;
  for (const Channel& at : all) along += at.grad_unit * at.normed / rms / of.group_size;
  for (int c = 0; c < of.group_size; ++c) {
    const Channel& at = all[c];
    const double grad = in.grad_out.get(first + c);
    const double unit = at.normed / rms;
    const double gated = of.gate_first ? unit : unit * at.factor;
    const double grad_normed = (at.grad_unit - unit * along) / rms;
    to.out.set(first + c, gated * at.weight);
    to.grad_x.set(first + c, of.gate_first ? grad_normed * at.factor : grad_normed);
    to.grad_gate.set(first + c,
                     at.slope * (of.gate_first ? grad_normed * at.x : grad * at.weight * unit));
    to.grad_weight.set(channel + c,
                       (row == 0 ? 0 : to.grad_weight.get(channel + c)) + grad * gated);
  }
}

norm::Input input_of(Array& array) {
  const Rows rows = array.rows(array.shape()[1]);
  return {rows.data, array.dtype(), {rows.batch_stride, rows.head_stride, rows.row_stride}};
}

norm::Output output_of(Array& array) { return {array.rows(array.shape()[1]).data, array.dtype()}; }

NormResults run(const Backend& backend, const NormCase& of, NormInputs& in) {
  NormResults results(of, of.dtype, of.gate_dtype);
  norm::Problem problem{{2, 3, of.length},      of.groups, of.group_size,  kEps, of.silu,
                        of.gate_first,          false,     input_of(in.x), {},   {},
                        output_of(results.out), {}};
  if (!of.is_bare) {
    problem.gate = input_of(in.gate);
    std::swap(problem.gate.strides[1], problem.gate.strides[2]);
    problem.weight = input_of(in.weight);
  }
  backend.norm.run(problem);

  problem.backward = true;
  problem.grad.out = input_of(in.grad_out);
  problem.grad.x = output_of(results.grad_x);
  const auto count = static_cast<int>(backend.norm.share_count(problem));
  Array shares(state_dtype(of.dtype), {1, count, 1, of.channels()});
  if (!of.is_bare) {
    problem.grad.gate = output_of(results.grad_gate);
    problem.grad.weight = output_of(results.grad_weight);
    problem.grad.shares = output_of(shares);
  }
  backend.norm.run(problem);
  if (!backend.norm.sums_shares) results.grad_weight = sum_heads(shares, 1);
  return results;
}

class NormContract : public testing::TestWithParam<Backend> {
 protected:
  static void check(const NormCase& of) {
    SCOPED_TRACE(testing::Message() << "dtypes " << int(of.dtype) << " and " << int(of.gate_dtype)
                                    << ", " << of.groups << " groups of " << of.group_size);
    NormInputs inputs(of);
    NormResults exact(of, kFloat64, kFloat64);
    for (int first = 0; first < static_cast<int>(inputs.x.size()); first += of.group_size)
      exact_group(of, inputs, first, exact);
    const NormResults actual = run(GetParam(), of, inputs);
    const auto expect_near = [&](Array NormResults::* result, const char* name) {
      const Array& x = actual.*result;
      EXPECT_LE(distance(x, exact.*result), bound_of(x.dtype()) * norm_of(exact.*result)) << name;
    };
    expect_near(&NormResults::out, "out");
    expect_near(&NormResults::grad_x, "dx");
    if (of.is_bare) return;
    expect_near(&NormResults::grad_gate, "dgate");
    expect_near(&NormResults::grad_weight, "dweight");
  }
};

TEST_P(NormContract, EveryDtypeAndOption) {
  for (const DType dtype : {kFloat32, kFloat64, kBFloat16, kFloat16}) {
    check({.dtype = dtype, .group_size = 88});
    check({.dtype = dtype, .groups = 3, .group_size = 5, .silu = false, .gate_first = true});
    check({.dtype = dtype, .length = 1, .group_size = 24, .is_bare = true});
  }
}

TEST_P(NormContract, AGateOfAnotherDtype) {
  check({.dtype = kFloat32, .gate_dtype = kFloat16, .groups = 2, .gate_first = true});
  check({.dtype = kBFloat16, .gate_dtype = kFloat32, .group_size = 72, .silu = false});
  check({.dtype = kFloat16, .gate_dtype = kBFloat16, .group_size = 19});
}

// On a GPU these take a few lanes, a block, and a block with several pieces for each thread.
TEST_P(NormContract, GroupsOfEverySize) {
  check({.groups = 17, .group_size = 1});
  check({.length = 1, .groups = 2, .group_size = 264, .gate_first = true});
  check({.length = 1, .group_size = 515});
  check({.dtype = kBFloat16, .length = 1, .group_size = 4104, .gate_first = true});
}

// More rows than a task of the CPU takes, and than a small card takes at once.
TEST_P(NormContract, ManyRows) {
  check({.dtype = kBFloat16, .length = 47, .group_size = 64});
  check({.length = 7, .group_size = 520, .gate_first = true});
  check({.length = 7, .group_size = 21});
}

INSTANTIATE_TEST_SUITE_P(, NormContract, testing::ValuesIn(backends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace linattn::test
