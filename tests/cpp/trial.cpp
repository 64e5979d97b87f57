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
  problem.log_decay = {inputs.log_decay.rows(of.heads), state_dtype(of.dtype), of.decay_width()};
  problem.beta = {inputs.beta.rows(of.heads), state_dtype(of.dtype), of.delta ? 1 : 0};
  problem.low_rank = {inputs.a.rows(of.heads), inputs.b.rows(of.heads)};
  problem.final = {results.kv.rows(of.heads), results.z.rows(of.heads)};
  return problem;
}

}  // namespace

Inputs::Inputs(const Case& of)
    : query(of.dtype, {of.batch, of.heads / of.query_sharing, of.queries(), of.key_dim}),
      key(of.dtype, {of.batch, of.heads / of.key_sharing, of.length, of.key_dim}),
      value(of.dtype, {of.batch, of.heads / of.value_sharing, of.length, of.value_dim}),
      kv(kv_of(of, of.dtype, of.heads / of.value_sharing)),
      z(z_of(of, of.dtype, of.heads / of.value_sharing)),
      log_decay(state_dtype_rows(of, of.dtype, heads_of(value), of.decay_width())),
      beta(state_dtype_rows(of, of.dtype, heads_of(value), of.delta ? 1 : 0)),
      a(low_rank_rows(of, of.dtype)),
      b(a),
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
  const std::vector<double> nans(kMaxDim, NAN);
  for (int i = 0; of.masked && i < of.batch * of.length; ++i) {
    if (random() % 4 != 0) continue;
    mask[i] = 1;
    for (Array* array : {&key, &value, &log_decay, &beta, &a, &b, &query, &grad_out}) {
      if (!of.low_rank && (array == &query || array == &grad_out)) continue;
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
      grad_b(grad_a) {}

Results run(const Backend& backend, const Case& of, Inputs& inputs) {
  Results results(of, of.dtype);
  Array centre(state_dtype(of.dtype),
               {of.sequences(), of.heads, 1, of.normalize ? of.value_dim : 0});
  const auto rows = [&](Array& array) { return array.rows(of.heads); };
  Problem problem = describe(of, inputs, results);
  problem.initial = {rows(inputs.kv), rows(inputs.z)};
  problem.centre = rows(centre);
  backend.attend(problem);

  problem.out = {};
  problem.final = {};
  problem.backward = true;
  problem.grad = {.out = rows(inputs.grad_out),
                  .final = {rows(inputs.grad_kv), rows(inputs.grad_z)},
                  .query = rows(results.grad_query),
                  .key = rows(results.grad_key),
                  .value = rows(results.grad_value),
                  .low_rank = {rows(results.grad_a), rows(results.grad_b)},
                  .initial = {rows(results.grad_kv), rows(results.grad_z)},
                  .log_decay = rows(results.grad_log_decay),
                  .beta = rows(results.grad_beta)};
  std::deque<Array> scratch;
  attention::for_each_scratch(problem, [&](Rows& to, int width) {
    to = rows(scratch.emplace_back(state_dtype_rows(of, of.dtype, of.heads, width)));
  });
  backend.attend(problem);
  return results;
}

Results run_steps(const Backend& backend, const Case& of, Inputs& inputs) {
  return run_steps_on({}, backend, of, inputs);
}

Results run_steps_on(const Pool& pool, const Backend& backend, const Case& of, Inputs& inputs) {
  Results results(of, of.dtype);
  results.kv = of.values_first ? transposed(inputs.kv) : inputs.kv;
  results.z = inputs.z;
  Problem problem = describe(of, inputs, results);
  problem.query_length = problem.key_length = 1;
  problem.pool = pool;
  problem.values_first = of.values_first;
  for (int t = 0; t < of.length; ++t) {
    backend.step(problem);
    for (Rows* rows :
         {&problem.query, &problem.key, &problem.value, &problem.out, &problem.log_decay.rows,
          &problem.beta.rows, &problem.low_rank.a, &problem.low_rank.b}) {
      rows->data += rows->row_stride;
    }
    if (of.masked) ++problem.mask.data;
  }
  if (of.values_first) results.kv = transposed(results.kv);
  return results;
}

}  // namespace linattn::test
