#include "window_trial.h"

#include <cmath>
#include <memory>
#include <numeric>
#include <random>

namespace linattn::test {
namespace {

using window::Gather;
using window::HistoryRows;
using window::Pass;
using Vector = std::vector<double>;

constexpr int kHeads = WindowCase::kHeads;
constexpr double kLogWeight = -0.5;

Array zeros(DType dtype, Array::Shape shape) {
  Array x(dtype, shape);
  for (std::size_t i = 0; i < x.size(); ++i) x.set(i, 0);
  return x;
}

Array of_queries(const WindowCase& of, DType dtype, int width) {
  return zeros(dtype, {of.batch(), kHeads, of.length, width});
}

// The state is in the tokens' dtype where tensor cores want it so.
HistoryArrays histories(const WindowCase& of, DType dtype, int width) {
  const bool is_rounded = !of.is_step && of.length > 1 && of.key_dim % 8 == 0;
  return {zeros(dtype, {of.batch(), 1, of.length, width}),
          zeros(is_rounded ? dtype : state_dtype(dtype),
                {of.sequences(), 1, of.sinks + of.window, width})};
}

HistoryRows view(HistoryArrays& of, int heads) {
  return {of.tokens.rows(heads), of.state.rows(heads), of.tokens.dtype(), of.state.dtype(),
          of.tokens.shape()[3]};
}

// A Layout, and the tables that it points to.
struct Tables {
  std::unique_ptr<bool[]> mask;
  std::vector<std::int64_t> counts, positions;
  window::Layout layout;

  Tables(const WindowCase& of, const std::vector<std::int64_t>& lengths)
      : mask(std::make_unique<bool[]>(std::size_t(of.batch()) * of.length)) {
    for (int b = 0; b < of.batch(); ++b) {
      counts.push_back(0);
      for (int t = 0; t < of.length; ++t) {
        mask[b * of.length + t] = of.ignores(b, t);
        counts.push_back(counts.back() + (of.ignores(b, t) ? 0 : 1));
        if (!of.ignores(b, t)) positions.push_back(t);
      }
      positions.resize(std::size_t(b + 1) * of.length, -1);
    }
    layout.sequences = {
        {of.offsets.empty() ? nullptr : of.offsets.data(), 1}, of.sequences(), of.length};
    layout.sinks = of.sinks;
    layout.window = of.window;
    layout.lengths = {lengths.data(), 1, true};
    if (!of.masked) return;
    layout.mask = {mask.get(), of.length, 1};
    if (of.is_step && of.length == 1) return;
    layout.counts = counts.data();
    layout.positions = positions.data();
  }
};

// Where a key and its value came from.
struct Source {
  bool in_state;
  int batch;
  int row;

  Vector read(const HistoryArrays& from) const {
    return (in_state ? from.state : from.tokens).row(batch, 0, row);
  }
  void add(HistoryArrays& to, double factor, const Vector& x) const {
    Vector sum = read(to);
    for (std::size_t c = 0; c < sum.size(); ++c) sum[c] += factor * x[c];
    (in_state ? to.state : to.tokens).set_row(batch, 0, row, sum);
  }
};

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// One query of one head, on the keys of its softmax part.
void attend(const WindowInputs& in, const std::vector<Source>& keys, int b, int head, int t,
            WindowResults& results) {
  const Vector query = in.query.row(b, head, t);
  const Vector upstream = in.grad_out.row(b, head, t);
  const Vector far = in.far.row(b, head, t);
  const double scale = 1 / std::sqrt(query.size());
  const auto weight = [&](Source key) { return std::exp(scale * dot(query, key.read(in.key))); };
  const double far_weight = std::exp(kLogWeight) * in.denominators.row(b, head, t)[0];
  double total = far_weight;
  for (const Source key : keys) total += weight(key);

  Vector out = far;
  for (double& x : out) x *= far_weight / total;
  for (const Source key : keys) {
    const Vector value = key.read(in.value);
    const double share = weight(key) / total;
    for (std::size_t c = 0; c < out.size(); ++c) out[c] += share * value[c];
  }
  results.out.set_row(b, head, t, out);
  results.blends.set_row(b, head, t, {far_weight / total, dot(upstream, out) - dot(upstream, far)});

  Vector query_grad(query.size());
  for (const Source key : keys) {
    const double share = weight(key) / total;
    const double grad = scale * share * (dot(upstream, key.read(in.value)) - dot(upstream, out));
    const Vector row = key.read(in.key);
    for (std::size_t c = 0; c < row.size(); ++c) query_grad[c] += grad * row[c];
    key.add(results.grad_key, grad, query);
    key.add(results.grad_value, share, upstream);
  }
  results.grad_query.set_row(b, head, t, query_grad);
}

}  // namespace

WindowInputs::WindowInputs(const WindowCase& of)
    : query(of_queries(of, of.dtype, of.key_dim)),
      far(of_queries(of, of.dtype, of.value_dim)),
      denominators(of_queries(of, state_dtype(of.dtype), 1)),
      grad_out(far),
      key(histories(of, of.dtype, of.key_dim)),
      value(histories(of, of.dtype, of.value_dim)) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> normal;
  for (Array* x : {&query, &far, &grad_out, &key.tokens, &key.state, &value.tokens, &value.state}) {
    for (std::size_t i = 0; i < x->size(); ++i) x->set(i, normal(random));
  }
  for (std::size_t i = 0; i < denominators.size(); ++i)
    denominators.set(i, std::exp(normal(random) + 2));
  for (HistoryArrays* x : {&key, &value}) {
    const int width = x->tokens.shape()[3];
    for (int b = 0; b < of.batch(); ++b) {
      for (int t = 0; t < of.length; ++t) {
        if (of.ignores(b, t)) x->tokens.set_row(b, 0, t, Vector(width, NAN));
      }
    }
    for (int n = 0; n < of.sequences(); ++n) {
      const auto held =
          static_cast<int>(clamped<std::int64_t>(of.held[n], 0, of.sinks + of.window));
      const int first = lesser(held, of.sinks);
      for (int row = first; row < first + of.sinks + of.window - held; ++row)
        x->state.set_row(n, 0, of.turned(row, of.turns), Vector(width));
    }
  }
}

WindowResults::WindowResults(const WindowCase& of)
    : out(of_queries(of, of.dtype, of.value_dim)),
      blends(of_queries(of, state_dtype(of.dtype), 2)),
      grad_query(of_queries(of, of.dtype, of.key_dim)),
      grad_key(histories(of, of.dtype, of.key_dim)),
      grad_value(histories(of, of.dtype, of.value_dim)),
      moved_key(grad_key),
      moved_value(grad_value),
      lengths(of.held) {
  for (std::int64_t& length : lengths) length = of.length_of(length, of.turns);
}

WindowResults run(const Backend& backend, const WindowCase& of, WindowInputs inputs) {
  WindowResults results(of);
  const std::vector<std::int64_t> initial_lengths = results.lengths;
  const Tables tables(of, of.is_step ? results.lengths : initial_lengths);
  window::Problem problem;
  problem.dtype = of.dtype;
  problem.heads = kHeads;
  problem.scale = 1 / std::sqrt(of.key_dim);
  problem.log_weight = kLogWeight;
  problem.layout = tables.layout;
  problem.query = inputs.query.rows(kHeads);
  problem.key = view(inputs.key, kHeads);
  problem.value = view(inputs.value, kHeads);
  problem.far = inputs.far.rows(kHeads);
  problem.denominators = inputs.denominators.rows(kHeads);
  problem.out = results.out.rows(kHeads);
  if (of.is_step) {
    problem.step_lengths = results.lengths.data();
    problem.ring = of.ring;
    if (of.length > 1) backend.window_pass(problem, Pass::kOutput);
    backend.window_pass(problem, of.length > 1 ? Pass::kAdvance : Pass::kStep);
    results.moved_key.state = inputs.key.state;
    results.moved_value.state = inputs.value.state;
    return results;
  }

  Array near = results.out;
  Array mixes = of_queries(of, state_dtype(of.dtype), 4);
  Array terms = mixes;
  Array sink_keys = zeros(of.dtype, {of.sequences(), 1, of.sinks, of.key_dim});
  Array sink_values = zeros(of.dtype, {of.sequences(), 1, of.sinks, of.value_dim});
  problem.near = near.rows(kHeads);
  problem.mixes = mixes.rows(kHeads);
  problem.grad = {.query = results.grad_query.rows(kHeads),
                  .key = view(results.grad_key, kHeads),
                  .value = view(results.grad_value, kHeads),
                  .sink_key = sink_keys.rows(kHeads),
                  .sink_value = sink_values.rows(kHeads),
                  .out = inputs.grad_out.rows(kHeads),
                  .terms = terms.rows(kHeads),
                  .blends = results.blends.rows(kHeads)};
  for (const Pass pass :
       {Pass::kOutput, Pass::kDeltas, Pass::kSinkGrad, Pass::kQueryGrad, Pass::kKeyGrad})
    backend.window_pass(problem, pass);

  const auto gather = [&](Gather how, HistoryArrays& keys, Array& key_rows, HistoryArrays& values,
                          Array& value_rows) {
    how.dtype = of.dtype;
    how.layout = tables.layout;
    how.rows = key_rows.shape()[2];
    how.heads = 1;
    how.key = {view(keys, 1), key_rows.rows(1), key_rows.dtype()};
    how.value = {view(values, 1), value_rows.rows(1), value_rows.dtype()};
    backend.window_gather(how);
  };
  Gather how;
  gather(how, inputs.key, results.moved_key.tokens, inputs.value, results.moved_value.tokens);
  how.what = Gather::What::kFinal;
  how.lengths = results.lengths.data();
  gather(how, inputs.key, results.moved_key.state, inputs.value, results.moved_value.state);
  how.backward = true;
  gather(how, results.grad_key, sink_keys, results.grad_value, sink_values);
  return results;
}

WindowResults by_definition(const WindowCase& of, const WindowInputs& inputs) {
  WindowCase exact = of;
  exact.dtype = DType::kFloat64;
  WindowResults results(exact);
  const int rows = of.sinks + of.window;
  for (int n = 0; n < of.sequences(); ++n) {
    const int b = of.offsets.empty() ? n : 0;
    const auto move = [&](Source from, Source to) {
      to.add(results.moved_key, 1, from.read(inputs.key));
      to.add(results.moved_value, 1, from.read(inputs.value));
    };
    // The row of the ith of `count` tokens that a state holds.
    const auto row_of = [&](int i, int count) { return i < of.sinks ? i : rows - count + i; };
    const auto held = static_cast<int>(lesser<std::int64_t>(of.held[n], rows));
    std::vector<Source> keys(held);
    for (int i = 0; i < held; ++i) keys[i] = {true, n, of.turned(row_of(i, held), of.turns)};
    int turns = of.is_step ? of.turns : 0;
    const bool is_turning = of.is_step && (of.ring || turns > 0);
    const int end = of.offsets.empty() ? of.length : of.offsets[n + 1];
    for (int t = of.offsets.empty() ? 0 : of.offsets[n]; t < end; ++t) {
      if (!of.ignores(b, t)) keys.push_back({false, b, t});
      if (is_turning && !of.ignores(b, t) && std::ssize(keys) > of.sinks)
        turns = (turns + 1) % of.window;
      if (std::ssize(keys) > rows) {
        move(keys[of.sinks], {false, b, t});
        keys.erase(keys.begin() + of.sinks);
      }
      for (int head = 0; head < kHeads; ++head) attend(inputs, keys, b, head, t, results);
    }
    const auto count = static_cast<int>(keys.size());
    results.lengths[n] = of.length_of(count, turns);
    for (int i = 0; i < count; ++i) move(keys[i], {true, n, of.turned(row_of(i, count), turns)});
  }
  return results;
}

}  // namespace linattn::test
