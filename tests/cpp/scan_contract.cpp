// What every back end must do with a Problem of a diagonal scan.
//
// The reference has no backward pass. It runs on complex numbers, and a tiny imaginary step along a
// random direction gives the loss's derivative, which an input's gradient must predict.
#include <gtest/gtest.h>

#include <cmath>
#include <complex>
#include <random>

#include "contract.h"
#include "planes_of.h"
#include "pool_case.h"

namespace linattn::test {
namespace {

using enum DType;
using scan::Kind;
using Number = std::complex<double>;

enum Input : std::uint8_t { kX, kGate, kZ, kB, kC, kRate, kBias, kSkip, kState, kInputs };
using Arrays = std::array<Array, kInputs>;  // empty for what a recurrence does not take

constexpr std::array kKinds{Kind::kGated, Kind::kSelective, Kind::kRwkv4};

struct ScanCase {
  Kind kind = Kind::kGated;
  DType dtype = kFloat32;
  int batch = 1;
  int length = 20;
  int channels = 6;
  int state_size = 4;  // of the selective scan, as are the groups
  int groups = 1;
  bool (*ignores)(int token) = nullptr;  // an ignored token holds NaN
  std::vector<std::int32_t> offsets = {};

  bool selects() const { return kind == Kind::kSelective; }
  int planes() const { return selects() ? state_size : kind == Kind::kRwkv4 ? 3 : 1; }
  int sequences() const { return offsets.empty() ? batch : static_cast<int>(offsets.size()) - 1; }
  int offset(int n) const { return offsets.empty() ? n * length : offsets[n]; }
  bool ignored(int token) const { return ignores != nullptr && ignores(token); }

  Arrays arrays() const {
    const DType wide = state_dtype(dtype);
    Arrays all;
    all[kX] = all[kGate] = {dtype, {batch, 1, length, channels}};
    all[kState] = {wide, {sequences(), 1, channels, planes()}};
    if (kind == Kind::kGated) return all;
    all[kRate] = {wide, {1, 1, channels, selects() ? state_size : 1}};
    all[kBias] = {dtype, {1, 1, channels, 1}};
    if (!selects()) return all;
    all[kZ] = all[kX];
    all[kB] = all[kC] = {dtype, {batch, groups, length, state_size}};
    all[kSkip] = {wide, {1, 1, channels, 1}};
    return all;
  }
};

void draw(Array& array, std::mt19937& random) {
  std::normal_distribution normal;
  for (std::size_t i = 0; i < array.size(); ++i) array.set(i, normal(random));
}

struct ScanInputs {
  explicit ScanInputs(const ScanCase& of)
      : values(of.arrays()), grad_out(values[kX]), grad_state(values[kState]) {
    std::mt19937 random(1);
    for (Array& array : values) draw(array, random);
    draw(grad_out, random);
    draw(grad_state, random);
    Array& decays = values[of.kind == Kind::kGated ? kGate : kRate];
    for (std::size_t i = 0; i < decays.size(); ++i)
      decays.set(i, -0.02 - 0.1 * std::abs(decays.get(i)));
    for (std::size_t i = 1; of.kind == Kind::kRwkv4 && i < values[kState].size(); i += 3)
      values[kState].set(i, 1 + std::abs(values[kState].get(i)));
    for (int t = 0; t < of.batch * of.length; ++t) {
      mask.push_back(static_cast<char>(of.ignored(t)));
      for (Array* array : {&values[kX], &values[kGate], &values[kZ], &values[kB], &grad_out}) {
        if (of.ignored(t) && array->size() > 0)
          array->set_row(t / of.length, 0, t % of.length, std::vector(array->shape()[3], 0. + NAN));
      }
    }
  }

  Arrays values;
  Array grad_out, grad_state;
  std::vector<char> mask;
};

struct ScanResults {
  explicit ScanResults(const ScanCase& of)
      : grads(of.arrays()), out(grads[kX]), state(grads[kState]) {}

  Arrays grads;
  Array out, state;
};

scan::Tokens tokens_of(Array& array) { return {array.rows(array.shape()[1]), array.dtype()}; }

scan::Problem describe(const ScanCase& of, ScanInputs& inputs, ScanResults& results) {
  scan::Problem problem;
  problem.kind = of.kind;
  problem.dtype = state_dtype(of.dtype);
  problem.channels = of.channels;
  problem.groups = of.groups;
  problem.planes = of.planes();
  problem.batch = of.batch;
  problem.sequences = {{}, of.sequences(), of.length};
  if (!of.offsets.empty()) problem.sequences.offsets = {of.offsets.data(), 1, false};
  if (of.ignores != nullptr)
    problem.mask = {reinterpret_cast<const bool*>(inputs.mask.data()), of.length, 1};
  problem.tokens[scan::kX] = tokens_of(inputs.values[kX]);
  problem.tokens[scan::kGate] = tokens_of(inputs.values[kGate]);
  problem.tokens[scan::kZ] = tokens_of(inputs.values[kZ]);
  problem.tokens[scan::kOut] = tokens_of(results.out);
  problem.bases[scan::kB] = tokens_of(inputs.values[kB]);
  problem.bases[scan::kC] = tokens_of(inputs.values[kC]);
  problem.rate = planes_of(inputs.values[kRate]);
  problem.bias = planes_of(inputs.values[kBias]);
  problem.skip = planes_of(inputs.values[kSkip]);
  problem.step_size.softplus = true;
  problem.initial = planes_of(inputs.values[kState]);
  problem.final = planes_of(results.state);
  return problem;
}

void run_in_workspace(const Backend& backend, scan::Problem problem) {
  const scan::Plan plan = backend.plan_scan(problem);
  std::vector<std::byte> workspace(plan.workspace_bytes, std::byte{0xff});
  problem.workspace = workspace.data();
  backend.run_scan(problem, plan);
}

void sum_weight_shares(const scan::Problem& problem, const scan::Plan& plan, const Array& shares,
                       Arrays& grads) {
  for (int band = 0; band < plan.bands; ++band) {
    const scan::BandPlace place = plan.place_of(problem, band);
    for (int p = 0; p < problem.weight_planes(); ++p) {
      Array& grad = grads[p == scan::kBiasPlane ? kBias : p == scan::kSkipPlane ? kSkip : kRate];
      std::vector<double> sums(place.count);
      for (int walk = 0; walk < plan.walks; ++walk) {
        const std::vector<double> share = shares.row(walk, p, band);
        for (int c = 0; c < place.count; ++c) sums[c] += share[c];
      }
      for (int c = 0; c < place.count && grad.size() > 0; ++c)
        grad.set((place.first + c) * grad.shape()[3] + std::max(0, p - scan::kRatePlanes), sums[c]);
    }
  }
}

void sum_basis_shares(const ScanCase& of, const scan::Plan& plan, const Array& shares, int which,
                      Array& grad) {
  for (int row = 0; row < of.batch * of.groups; ++row) {
    for (int s = 0; s < of.state_size; ++s) {
      std::vector<double> sums(of.length);
      for (int band = 0; band < plan.bands_per_group; ++band) {
        const std::vector<double> share = shares.row(row * plan.bands_per_group + band, which, s);
        for (int t = 0; t < of.length; ++t) sums[t] += share[t];
      }
      for (int t = 0; t < of.length; ++t)
        grad.set((row * of.length + t) * of.state_size + s, sums[t]);
    }
  }
}

ScanResults run(const Backend& backend, const ScanCase& of, ScanInputs& inputs) {
  ScanResults results(of);
  scan::Problem problem = describe(of, inputs, results);
  run_in_workspace(backend, problem);
  problem.backward = true;
  problem.tokens[scan::kOut] = {};
  problem.tokens[scan::kGradOut] = tokens_of(inputs.grad_out);
  problem.tokens[scan::kGradX] = tokens_of(results.grads[kX]);
  problem.tokens[scan::kGradGate] = tokens_of(results.grads[kGate]);
  problem.tokens[scan::kGradZ] = tokens_of(results.grads[kZ]);
  const scan::Plan plan = backend.plan_scan(problem);
  Array weight_shares(problem.dtype, {static_cast<int>(plan.walks), problem.weight_planes(),
                                      plan.bands, plan.width});
  Array basis_shares(problem.dtype,
                     {of.batch * plan.bands, of.selects() ? 2 : 0, of.state_size, of.length});
  problem.grad = {planes_of(inputs.grad_state), planes_of(results.grads[kState]),
                  weight_shares.rows(1).data, basis_shares.rows(1).data};
  run_in_workspace(backend, problem);
  sum_weight_shares(problem, plan, weight_shares, results.grads);
  if (of.selects()) {
    sum_basis_shares(of, plan, basis_shares, scan::kB, results.grads[kB]);
    sum_basis_shares(of, plan, basis_shares, scan::kC, results.grads[kC]);
  }
  return results;
}

// The equations in float64, with one input moved by kStep i along a direction.
class Reference {
 public:
  static constexpr double kStep = 1e-40;

  Reference(const ScanCase& of, const ScanInputs& inputs, int moved = kInputs,
            const Array& direction = {})
      : out(kFloat64, inputs.grad_out.shape()),
        state(kFloat64, inputs.grad_state.shape()),
        of_(of),
        inputs_(inputs),
        moved_(moved),
        direction_(direction) {
    for (std::size_t i = 0; i < out.size(); ++i) out.set(i, 0);
    for (int n = 0; n < of.sequences(); ++n) {
      for (int c = 0; c < of.channels; ++c) run_channel(n, c);
    }
  }

  Array out, state;
  double derivative = 0;

 private:
  Number get(Input input, int index) const {
    return {inputs_.values[input].get(index), input == moved_ ? kStep * direction_.get(index) : 0};
  }

  void put(Array& result, const Array& upstream, int index, Number x) {
    result.set(index, x.real());
    derivative += upstream.get(index) * x.imag() / kStep;
  }

  void run_channel(int n, int c) {
    const int first = (n * of_.channels + c) * of_.planes();
    std::vector<Number> h(of_.planes());
    for (int p = 0; p < of_.planes(); ++p) h[p] = get(kState, first + p);
    for (int t = of_.offset(n); t < of_.offset(n + 1); ++t) {
      if (!of_.ignored(t)) put(out, inputs_.grad_out, t * of_.channels + c, step(h, t, c));
    }
    for (int p = 0; p < of_.planes(); ++p) put(state, inputs_.grad_state, first + p, h[p]);
  }

  Number step(std::vector<Number>& h, int t, int c) const {
    const Number x = get(kX, t * of_.channels + c);
    const Number gate = get(kGate, t * of_.channels + c);
    if (of_.kind == Kind::kGated) return h[0] = exp(gate) * h[0] + x;
    if (of_.kind == Kind::kRwkv4) {
      const Number own = exp(gate + get(kBias, c) - h[2]);
      const Number y = (h[0] + own * x) / (h[1] + own);
      const Number decayed = h[2] + get(kRate, c);
      h[2] = decayed.real() > gate.real() ? decayed : gate;
      h[0] = exp(decayed - h[2]) * h[0] + exp(gate - h[2]) * x;
      h[1] = exp(decayed - h[2]) * h[1] + exp(gate - h[2]);
      return y;
    }
    const Number delta = log(1. + exp(gate + get(kBias, c)));
    const int group = t / of_.length * of_.groups + c / (of_.channels / of_.groups);
    const int basis = (group * of_.length + t % of_.length) * of_.state_size;
    Number y = get(kSkip, c) * x;
    for (int s = 0; s < of_.state_size; ++s) {
      h[s] =
          exp(delta * get(kRate, c * of_.state_size + s)) * h[s] + delta * x * get(kB, basis + s);
      y += get(kC, basis + s) * h[s];
    }
    const Number z = get(kZ, t * of_.channels + c);
    return y * z / (1. + exp(-z));
  }

  const ScanCase& of_;
  const ScanInputs& inputs_;
  int moved_;
  Array direction_;
};

class ScanContract : public testing::TestWithParam<Backend> {
 protected:
  static void check(const ScanCase& of) {
    SCOPED_TRACE(testing::Message() << "kind " << int(of.kind) << ", dtype " << int(of.dtype)
                                    << ", T " << of.length << ", C " << of.channels);
    ScanInputs inputs(of);
    const ScanResults actual = run(GetParam(), of, inputs);
    const Reference expected(of, inputs);
    EXPECT_LE(distance(actual.out, expected.out), bound_of(of.dtype) * norm_of(expected.out));
    EXPECT_LE(distance(actual.state, expected.state),
              bound_of(state_dtype(of.dtype)) * norm_of(expected.state));
    std::mt19937 random(2);
    for (int input = 0; input < kInputs; ++input) {
      const Array& grad = actual.grads[input];
      if (grad.size() == 0) continue;
      Array direction(kFloat64, grad.shape());
      draw(direction, random);
      double predicted = 0;
      for (std::size_t i = 0; i < grad.size(); ++i) predicted += grad.get(i) * direction.get(i);
      // An error's projection on a normal vector has the error's norm as its deviation.
      EXPECT_NEAR(predicted, Reference(of, inputs, input, direction).derivative,
                  2 * bound_of(grad.dtype()) * norm_of(grad))
          << "input " << input;
    }
  }

  static void check_every_kind(ScanCase of) {
    for (const Kind kind : kKinds) {
      of.kind = kind;
      check(of);
    }
  }
};

TEST_P(ScanContract, DTypes) {
  for (const DType dtype : {kFloat32, kFloat64, kBFloat16, kFloat16})
    check_every_kind({.dtype = dtype, .batch = 2, .length = 110});
}

TEST_P(ScanContract, LengthsAndChannels) {
  for (const int length : {0, 1, 2, 15, 16, 17, 48, 49})
    check_every_kind({.dtype = kBFloat16, .length = length});
  for (const int channels : {0, 1, 64, 129, 1028})
    check_every_kind({.length = 3, .channels = channels});
}

TEST_P(ScanContract, StateSizesAndGroups) {
  for (const DType dtype : {kFloat32, kFloat64}) {
    check({Kind::kSelective, dtype, 2, 18, 32, 16});
    check({Kind::kSelective, dtype, 2, 18, 264, 1, 2});
    check({Kind::kSelective, dtype, 1, 18, 48, 19, 3});
    check({Kind::kSelective, dtype, 1, 3, 2, scan::kMaxPlanes});
  }
}

TEST_P(ScanContract, IgnoredTokensAreAbsent) {
  using Ignores = bool (*)(int);
  for (const Ignores ignores : std::initializer_list<Ignores>{
           [](int t) { return t % 3 == 0; },
           [](int t) { return t < 130; },
           [](int t) { return t > 20; },
           [](int t) { return t > 1 && t < 150; },
           [](int /*t*/) { return true; },
       })
    check_every_kind({.length = 160, .ignores = ignores});
}

TEST_P(ScanContract, PackedSequences) {
  for (const std::vector<std::int32_t>& offsets :
       {std::vector{0}, {0, 5, 5, 9}, {0, 1, 2, 110, 111, 160}})
    check_every_kind(
        {.length = 160, .ignores = [](int t) { return t % 7 == 3; }, .offsets = offsets});
}

// Long enough for every back end to split it, with some segments that are ignored as a whole.
TEST_P(ScanContract, OneLongSequence) {
  for (const Kind kind : kKinds) {
    ScanCase of{.kind = kind, .channels = 2, .state_size = 3};
    of.length = 12'400 / of.planes();
    of.ignores = [](int t) { return t % 3000 > 200; };
    ScanInputs inputs(of);
    ScanResults results(of);
    EXPECT_GE(GetParam().plan_scan(describe(of, inputs, results)).split.count, 4);
    check(of);
  }
}

// The kernels check neither offsets nor slots. A sanitizer must see no access out of bounds.
TEST_P(ScanContract, WrongOffsetsStayInBounds) {
  for (const std::vector<std::int32_t>& offsets :
       {std::vector{-70, 1 << 30}, {2000, -1}, {0, 1 << 30, 1 << 30}, {30, 40}}) {
    const ScanCase of{.kind = Kind::kSelective, .length = 160, .offsets = offsets};
    ScanInputs inputs(of);
    run(GetParam(), of, inputs);
    EXPECT_TRUE(inputs.values == ScanInputs(of).values);
  }
}

TEST_P(ScanContract, AStepSkipsSlotsOutsideThePool) {
  for (const Kind kind : kKinds) {
    const ScanCase of{.kind = kind, .batch = 3, .length = 1};
    ScanInputs inputs(of);
    const ScanResults plain = run(GetParam(), of, inputs);
    ScanResults results(of);
    results.state = inputs.values[kState];
    scan::Problem problem = describe(of, inputs, results);
    const std::array<std::int32_t, 3> slots{-7, 1, 3};
    problem.pool = {{slots.data(), 1, false}, 3};
    problem.initial = problem.final;
    run_in_workspace(GetParam(), problem);
    for (int b = 0; b < 3; ++b) {
      EXPECT_EQ(results.out.row(b, 0, 0),
                b == 1 ? plain.out.row(b, 0, 0) : std::vector<double>(of.channels));
      EXPECT_EQ(results.state.row(b, 0, 5),
                (b == 1 ? plain.state : inputs.values[kState]).row(b, 0, 5));
    }
  }
}

// One channel of a state. RWKV-4's exponent is free, so its sums are given without it.
std::vector<double> meaning_of(Kind kind, std::vector<double> state) {
  if (kind != Kind::kRwkv4) return state;
  return {state[0] * std::exp(state[2]), state[1] * std::exp(state[2]), 0};
}

void serve(const Backend& backend, ScanCase of, DType stored, const PoolCase& served) {
  served.shape(of);
  ScanInputs inputs(of);
  Array pool(stored, {PoolCase::kRows, 1, of.channels, of.planes()});
  for (std::size_t i = 0; i < pool.size(); ++i) pool.set(i, 1.5 + std::sin(i));
  const auto meanings = [&](const Array& states) {
    Array all(kFloat64, states.shape());
    for (int row = 0; row < states.shape()[0] * of.channels; ++row) {
      const int n = row / of.channels, c = row % of.channels;
      all.set_row(n, 0, c, meaning_of(of.kind, states.row(n, 0, c)));
    }
    return all;
  };
  std::vector<double> empty(of.planes());
  if (of.kind == Kind::kRwkv4) empty[2] = -40;  // the reference would overflow at -inf
  for (int n = 0; n < of.sequences(); ++n) {
    const auto row = static_cast<int>(served.rows_of(n).read);
    for (int c = 0; c < of.channels; ++c)
      inputs.values[kState].set_row(n, 0, c, row == kNoRow ? empty : pool.row(row, 0, c));
  }
  Array expected = meanings(pool);
  const auto expect = [&](int n, std::int64_t row, std::int64_t tokens) {
    if (row == kNoRow) return;
    ScanCase cut = of;  // in which all other sequences are empty
    cut.offsets.assign(served.offsets.size(), served.offsets[n] + static_cast<int>(tokens));
    std::fill_n(cut.offsets.begin(), n + 1, served.offsets[n]);
    const Array states = meanings(Reference(cut, inputs).state);
    for (int c = 0; c < of.channels; ++c) expected.set_row(int(row), 0, c, states.row(n, 0, c));
  };
  for (int n = 0; n < of.sequences(); ++n) {
    const PoolRows rows = served.rows_of(n);
    expect(n, rows.written, rows.tokens);
    expect(n, rows.snapshot, rows.snapshot_at);
  }
  Reference whole(of, inputs);
  served.clear_skipped(whole.out);

  ScanResults results(of);
  scan::Problem problem = describe(of, inputs, results);
  problem.pool = served.pool();
  problem.initial = problem.final = planes_of(pool);
  run_in_workspace(backend, problem);
  EXPECT_LE(distance(meanings(pool), expected), bound_of(stored) * norm_of(expected));
  if (problem.pool.needs_outputs()) {
    EXPECT_LE(distance(results.out, whole.out), bound_of(of.dtype) * norm_of(whole.out));
  }
}

TEST_P(ScanContract, AStepServesAPool) {
  const auto ignores = [](int t) { return t % 7 == 3 || (t > 60 && t < 250); };
  for (const PoolCase::Use use : PoolCase::kUses) {
    SCOPED_TRACE(testing::Message() << "use " << int(use));
    const PoolCase served(use);
    serve(GetParam(), {.kind = Kind::kGated, .ignores = ignores}, kFloat32, served);
    serve(GetParam(), {.kind = Kind::kRwkv4, .ignores = ignores}, kFloat16, served);
    serve(GetParam(), {.kind = Kind::kRwkv4}, kBFloat16, served.evened(1));
    // With planes enough for the CPU to split it too.
    serve(GetParam(),
          {.kind = Kind::kSelective, .channels = 16, .state_size = 16, .ignores = ignores},
          use == PoolCase::Use::kUpdate ? kBFloat16 : kFloat32, served);
  }
}

// One call of 129 tokens, against steps of 128 and 1.
TEST_P(ScanContract, AnInvariantCallMayBeCut) {
  for (const Kind kind : kKinds) {
    const ScanCase of{.kind = kind, .length = 129};
    ScanInputs inputs(of);
    ScanResults whole(of);
    scan::Problem problem = describe(of, inputs, whole);
    problem.is_invariant = true;
    run_in_workspace(GetParam(), problem);
    ScanResults cut(of);
    cut.state = inputs.values[kState];
    problem.initial = problem.final = planes_of(cut.state);
    for (const std::array<std::int32_t, 2> offsets : {std::array{0, 128}, {128, 129}}) {
      problem.sequences.offsets = {offsets.data(), 1, false};
      problem.tokens[scan::kOut] = tokens_of(cut.out);
      run_in_workspace(GetParam(), problem);
      EXPECT_EQ(cut.out.row(0, 0, offsets[1] - 1), whole.out.row(0, 0, offsets[1] - 1));
    }
    EXPECT_TRUE(cut.state == whole.state);
  }
}

INSTANTIATE_TEST_SUITE_P(, ScanContract, testing::ValuesIn(backends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace linattn::test
