#include "trial.h"

#include <cmath>
#include <deque>
#include <random>

#include "attention/rules.h"

namespace linattn::test {
namespace {

Array kv_of(const Case& of, DType dtype, int heads) {
  return {state_dtype(dtype), {of.causal ? of.sequences() : 0, heads, of.key_dim, of.value_dim}};
}

Array z_of(const Case& of, DType dtype, int heads) {
  return {state_dtype(dtype),
          {of.causal && of.normalize ? of.sequences() : 0, heads, 1, of.key_dim}};
}

int heads_of(const Array& array) { return array.shape()[1]; }

Array state_dtype_rows(const Case& of, DType dtype, int heads, int width) {
  return {state_dtype(dtype), {of.batch, heads, of.queries(), width}};
}

Array low_rank_rows(const Case& of, DType dtype) {
  return {dtype, {of.batch, of.heads, of.length, of.low_rank ? of.key_dim : 0}};
}

Array gate_rows(const Case& of, DType dtype) {
  return {dtype, {of.batch, of.heads, of.length, of.gated ? of.value_dim : 0}};
}

DType dt_dtype(const Case& of) { return of.narrow ? of.dtype : state_dtype(of.dtype); }

Array per_head(const Case& of, int width) { return {dt_dtype(of), {1, of.heads, 1, width}}; }

Array gates_of(const Case& of, DType dtype, int width) {
  return {dtype, {of.batch, of.heads / of.value_sharing, of.length, width}};
}

// A_log or dt_bias.
Array raw_weights(const Case& of, DType dtype, int width) {
  return {state_dtype(dtype), {1, of.heads / of.value_sharing, 1, of.has_raw_decay() ? width : 0}};
}

Gates as_gates(const Case& of, Array& array) {
  return {array.rows(of.heads), array.dtype(), array.shape()[3]};
}

Gates for_all_tokens(const Case& of, Array& array) {
  Gates shared = as_gates(of, array);
  shared.rows.batch_stride = shared.rows.row_stride = 0;
  return shared;
}

attention::StateSpace state_space_of(const Case& of, Inputs& inputs) {
  return {as_gates(of, inputs.dt),
          for_all_tokens(of, inputs.rate),
          for_all_tokens(of, inputs.bias),
          of.step_size(),
          for_all_tokens(of, inputs.skip),
          inputs.gate.rows(of.heads),
          false,
          as_gates(of, inputs.own),
          as_gates(of, inputs.divisor),
          of.rank};
}

void draw_raw_gates(const Case& of, Inputs& inputs, std::mt19937& random) {
  const auto fill = [&](Array& array, double mean) {
    std::normal_distribution normal(mean);
    for (std::size_t i = 0; i < array.size(); ++i) array.set(i, normal(random));
  };
  if (of.has_raw_decay()) fill(inputs.log_decay, 0);
  if (of.largest_beta != 0) fill(inputs.beta, 0);
  fill(inputs.log_rate, -0.5);
  fill(inputs.decay_bias, -3);
}

void draw_state_space(const Case& of, Inputs& inputs, std::mt19937& random) {
  const auto fill = [&](Array& array, auto distribution) {
    for (std::size_t i = 0; i < array.size(); ++i) array.set(i, distribution(random));
  };
  fill(inputs.dt, of.bare_dt ? std::normal_distribution(0.1, 0.1) : std::normal_distribution());
  fill(inputs.rate, std::uniform_real_distribution(-0.5, -0.02));
  fill(inputs.bias, std::uniform_real_distribution(-3.0, -2.0));
  fill(inputs.skip, std::normal_distribution());
  fill(inputs.gate, std::normal_distribution(0.0, 2.0));
  fill(inputs.divisor, std::uniform_real_distribution(0.3, 3.0));
  fill(inputs.own, std::normal_distribution(0.0, 0.3));
}

void fill_zeros(Array& array) {
  for (std::size_t i = 0; i < array.size(); ++i) array.set(i, 0);
}

// The sum of the rows of each head of `shares`.
void sum_rows(const Array& shares, Array& sums) {
  const auto [batch, heads, rows, columns] = shares.shape();
  fill_zeros(sums);
  for (std::size_t i = 0; i < shares.size(); ++i) {
    const std::size_t to = i / columns / rows * columns + i % columns;
    sums.set(to, sums.get(to) + shares.get(i));
  }
}

}  // namespace

Array transposed(const Array& array) {
  const auto [batch, heads, rows, columns] = array.shape();
  Array result(array.dtype(), {batch, heads, columns, rows});
  const std::size_t matrix = std::size_t{1} * rows * columns;
  for (std::size_t i = 0; i < array.size(); ++i)
    result.set(i - i % matrix + i % columns * rows + i % matrix / columns, array.get(i));
  return result;
}

Problem describe(const Case& of, Inputs& inputs, Results& results) {
  Problem problem;
  problem.dtype = of.dtype;
  problem.feature_map = of.feature_map;
  problem.causal = of.causal;
  problem.normalize = of.normalize;
  problem.scale = of.scale;
  problem.eps = of.eps;
  problem.batch = of.batch;
  problem.sequences = of.sequences();
  problem.query_length = of.queries();
  problem.key_length = of.length;
  problem.heads = of.heads;
  problem.key_dim = of.key_dim;
  problem.value_dim = of.value_dim;
  problem.query = inputs.query.rows(of.heads);
  problem.key = inputs.key.rows(of.heads);
  problem.value = inputs.value.rows(of.heads);
  problem.out = results.out.rows(of.heads);
  if (of.masked) problem.mask = {reinterpret_cast<const bool*>(inputs.mask.data()), of.length, 1};
  if (!of.offsets.empty()) problem.offsets = {of.offsets.data(), 1, false};
  problem.log_decay = as_gates(of, inputs.log_decay);
  problem.beta = as_gates(of, inputs.beta);
  problem.raw_gates = {for_all_tokens(of, inputs.log_rate), for_all_tokens(of, inputs.decay_bias),
                       kLowerBound, of.decay_form, of.largest_beta};
  problem.ignores_queries = of.ignores_queries;
  problem.low_rank = {inputs.a.rows(of.heads), inputs.b.rows(of.heads)};
  if (of.state_space) problem.state_space = state_space_of(of, inputs);
  problem.final = {results.kv.rows(of.heads), results.z.rows(of.heads)};
  return problem;
}

Inputs::Inputs(const Case& of)
    : query(of.dtype, {of.batch, of.heads / of.query_sharing, of.queries(), of.key_dim}),
      key(of.dtype, {of.batch, of.heads / of.key_sharing, of.length, of.key_dim}),
      value(of.dtype, {of.batch, of.heads / of.value_sharing, of.length, of.value_dim}),
      kv(kv_of(of, of.dtype, of.heads / of.value_sharing)),
      z(z_of(of, of.dtype, of.heads / of.value_sharing)),
      log_decay(
          gates_of(of, of.has_raw_decay() ? of.dtype : state_dtype(of.dtype), of.decay_width())),
      beta(gates_of(of, of.largest_beta != 0 ? of.dtype : state_dtype(of.dtype), of.delta ? 1 : 0)),
      a(low_rank_rows(of, of.dtype)),
      b(a),
      dt(dt_dtype(of), {of.batch, of.heads, of.length, of.state_space ? 1 : 0}),
      rate(per_head(of, of.state_space && !of.weighted ? 1 : 0)),
      bias(per_head(of, of.state_space && !of.bare_dt ? 1 : 0)),
      skip(per_head(of, of.skip_width())),
      gate(gate_rows(of, of.dtype)),
      own(gates_of(of, dt_dtype(of), of.weighted && !of.divided ? 1 : 0)),
      divisor(gates_of(of, dt_dtype(of), of.divided ? 1 : 0)),
      log_rate(raw_weights(of, of.dtype, 1)),
      decay_bias(raw_weights(of, of.dtype, of.decay_width())),
      grad_out(of.dtype, {of.batch, of.heads, of.queries(), of.value_dim}),
      grad_kv(kv),
      grad_z(z),
      mask(static_cast<std::size_t>(of.batch) * of.length) {
  std::mt19937 random(1);
  std::normal_distribution normal;
  for (Array* array : {&query, &key, &value, &kv, &z, &grad_out, &grad_kv, &grad_z}) {
    for (std::size_t i = 0; i < array->size(); ++i) array->set(i, normal(random));
  }
  for (std::size_t i = 0; i < z.size(); ++i) z.set(i, 1 + std::abs(z.get(i)));
  std::uniform_real_distribution uniform;
  for (std::size_t i = 0; i < log_decay.size(); ++i) {
    log_decay.set(i, random() % 200 == 0 ? -HUGE_VAL : -0.05 * uniform(random));
  }
  for (std::size_t i = 0; i < beta.size(); ++i) beta.set(i, uniform(random));
  for (std::size_t i = 0; i < a.size(); ++i) {  // b is near -a, and both near length 1
    a.set(i, (2 * uniform(random) - 1) * std::sqrt(2.0 / of.key_dim));
    b.set(i, -a.get(i) * uniform(random));
    if (of.key_dim == 1) b.set(i, b.get(i) / 2);
  }
  draw_state_space(of, *this, random);
  draw_raw_gates(of, *this, random);
  const std::vector<double> nans(kMaxDim, NAN);
  for (int i = 0; of.masked && i < of.batch * of.length; ++i) {
    if (random() % 4 != 0) continue;
    mask[i] = 1;
    for (Array* array :
         {&key, &value, &log_decay, &beta, &a, &b, &dt, &gate, &own, &divisor, &query, &grad_out}) {
      if (!of.masks_queries() && (array == &query || array == &grad_out)) continue;
      for (int h = 0; h < heads_of(*array); ++h)
        array->set_row(i / of.length, h, i % of.length, nans);
    }
  }
}

Results::Results(const Case& of, DType dtype)
    : out(dtype, {of.batch, of.heads, of.queries(), of.value_dim}),
      kv(kv_of(of, dtype, of.heads / of.value_sharing)),
      z(z_of(of, dtype, of.heads / of.value_sharing)),
      grad_query(dtype, {of.batch, of.heads, of.queries(), of.key_dim}),
      grad_key(dtype, {of.batch, of.heads, of.length, of.key_dim}),
      grad_value(dtype, {of.batch, of.heads, of.length, of.value_dim}),
      grad_kv(kv_of(of, dtype, of.heads)),
      grad_z(z_of(of, dtype, of.heads)),
      grad_log_decay(state_dtype_rows(of, dtype, of.heads, of.decay_width())),
      grad_beta(state_dtype_rows(of, dtype, of.heads, of.delta ? 1 : 0)),
      grad_a(low_rank_rows(of, dtype)),
      grad_b(grad_a),
      grad_dt(state_dtype_rows(of, dtype, of.heads, of.state_space ? 1 : 0)),
      grad_rate(state_dtype_rows(of, dtype, of.heads, of.state_space && !of.weighted ? 1 : 0)),
      grad_gate(gate_rows(of, dtype)),
      grad_own(state_dtype_rows(of, dtype, of.heads, of.weighted && !of.divided ? 1 : 0)),
      grad_divisor(state_dtype_rows(of, dtype, of.heads, of.divided ? 1 : 0)),
      grad_skip(DType::kFloat64, {of.batch, of.heads, 1, of.skip_width() > 0 ? of.value_dim : 0}),
      grad_raw_decay(gates_of(of, dtype, of.has_raw_decay() ? of.decay_width() : 0)),
      grad_raw_beta(gates_of(of, dtype, of.largest_beta != 0 ? 1 : 0)),
      grad_log_rate(raw_weights(of, dtype, 1)),
      grad_decay_bias(raw_weights(of, dtype, of.decay_width())) {
  fill_zeros(grad_skip);
}

Results run(const Backend& backend, const Case& of, Inputs& inputs) {
  Results results(of, of.dtype);
  Array centre(state_dtype(of.dtype),
               {of.sequences(), of.heads, 1, of.normalize ? of.value_dim : 0});
  const auto rows = [&](Array& array) { return array.rows(of.heads); };
  Problem problem = describe(of, inputs, results);
  problem.initial = {rows(inputs.kv), rows(inputs.z)};
  problem.centre = rows(centre);
  const auto saved_words =
      static_cast<int>(backend.saved_bytes ? backend.saved_bytes(problem) / 4 : 0);
  Array saved(DType::kFloat32, {of.batch, of.heads, 1, saved_words});
  problem.saved = rows(saved);
  backend.attend(problem);

  problem.out = {};
  problem.final = {};
  problem.backward = true;
  const int parts = of.heads / (backend.summed_heads ? backend.summed_heads(problem) : 1);
  results.grad_query = Array(of.dtype, {of.batch, parts, of.queries(), of.key_dim});
  results.grad_key = Array(of.dtype, {of.batch, parts, of.length, of.key_dim});
  problem.grad = {.out = rows(inputs.grad_out),
                  .final = {rows(inputs.grad_kv), rows(inputs.grad_z)},
                  .query = rows(results.grad_query),
                  .key = rows(results.grad_key),
                  .value = rows(results.grad_value),
                  .low_rank = {rows(results.grad_a), rows(results.grad_b)},
                  .state_space = {.dt = rows(results.grad_dt),
                                  .rate = rows(results.grad_rate),
                                  .skip = {},
                                  .gate = rows(results.grad_gate),
                                  .own = rows(results.grad_own),
                                  .divisor = rows(results.grad_divisor)},
                  .initial = {rows(results.grad_kv), rows(results.grad_z)},
                  .log_decay = rows(results.grad_log_decay),
                  .beta = rows(results.grad_beta)};
  const auto shares = static_cast<int>(of.skip_width() > 0 ? backend.skip_shares(problem) : 0);
  Array skip_shares(state_dtype(of.dtype), {of.batch, of.heads, shares, of.value_dim});
  fill_zeros(skip_shares);
  problem.grad.state_space.skip = rows(skip_shares);
  std::deque<Array> scratch;
  attention::for_each_scratch(problem, [&](Rows& to, int width) {
    to = rows(scratch.emplace_back(state_dtype_rows(of, of.dtype, of.heads, width)));
  });
  backend.attend(problem);
  sum_rows(skip_shares, results.grad_skip);
  if (problem.raw_gates) {
    backend.finish_raw_gates(
        problem,
        {as_gates(of, results.grad_raw_decay), as_gates(of, results.grad_raw_beta),
         for_all_tokens(of, results.grad_log_rate), for_all_tokens(of, results.grad_decay_bias)});
  }
  return results;
}

Results run_steps(const Backend& backend, const Case& of, Inputs& inputs) {
  return run_steps_on({}, backend, of, inputs);
}

Results run_steps_on(const Pool& pool, const Backend& backend, const Case& of, Inputs& inputs,
                     int tokens) {
  Results results(of, of.dtype);
  results.kv = of.values_first ? transposed(inputs.kv) : inputs.kv;
  results.z = inputs.z;
  Problem problem = describe(of, inputs, results);
  problem.query_length = problem.key_length = problem.most_steps = tokens;
  problem.in_place = true;
  problem.initial = problem.final;
  problem.pool = pool;
  problem.pool_dtype = inputs.kv.dtype();
  problem.values_first = of.values_first;
  for (int t = 0; t < of.length; t += tokens) {
    backend.step(problem);
    for (Rows* rows : {&problem.query, &problem.key, &problem.value, &problem.out,
                       &problem.log_decay.rows, &problem.beta.rows, &problem.low_rank.a,
                       &problem.low_rank.b, &problem.state_space.dt.rows, &problem.state_space.gate,
                       &problem.state_space.divisor.rows}) {
      rows->data += tokens * rows->row_stride;
    }
    if (of.masked) problem.mask.data += tokens;
  }
  if (of.values_first) results.kv = transposed(results.kv);
  return results;
}

}  // namespace linattn::test
