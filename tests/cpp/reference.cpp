// What linattn.reference is to the Python tests, for builds that cannot load torch: sanitizers and
// other processors. z is the last column of the state, the one that a value of 1 writes.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "trial.h"

namespace linattn::test {
namespace {

using Vector = std::vector<double>;
using Matrix = std::vector<Vector>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void add_scaled(Vector& to, double factor, const Vector& x) {
  for (std::size_t i = 0; i < to.size(); ++i) to[i] += factor * x[i];
}

Vector scaled(double factor, Vector x) {
  for (double& e : x) e *= factor;
  return x;
}

void add_outer(Matrix& to, const Vector& left, const Vector& right) {
  for (std::size_t i = 0; i < to.size(); ++i) add_scaled(to[i], left[i], right);
}

Vector times(const Matrix& matrix, const Vector& right) {
  Vector product;
  for (const Vector& row : matrix) product.push_back(dot(row, right));
  return product;
}

Vector times(const Vector& left, const Matrix& matrix) {
  Vector product(matrix[0].size());
  for (std::size_t i = 0; i < matrix.size(); ++i) add_scaled(product, left[i], matrix[i]);
  return product;
}

Vector phi(FeatureMap map, Vector x) {
  const double norm = std::sqrt(dot(x, x) + kL2NormEps);
  for (double& e : x) {
    if (map == FeatureMap::kElu) e = e > 0 ? e + 1 : std::exp(e);
    if (map == FeatureMap::kRelu) e = std::max(e, 0.0);
    if (map == FeatureMap::kL2Norm) e /= norm;
  }
  return x;
}

Vector phi_backward(FeatureMap map, const Vector& x, Vector grad) {
  const double square = dot(x, x) + kL2NormEps;
  const double along = dot(x, grad) / square;
  for (std::size_t i = 0; i < x.size(); ++i) {
    if (map == FeatureMap::kElu) grad[i] *= std::exp(std::min(x[i], 0.0));
    if (map == FeatureMap::kRelu && x[i] <= 0) grad[i] = 0;
    if (map == FeatureMap::kL2Norm) grad[i] = (grad[i] - along * x[i]) / std::sqrt(square);
  }
  return grad;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// One output head of one sequence.
class Recurrence {
 public:
  Recurrence(const Case& of, const Inputs& inputs, Results& results, int sequence, int head)
      : of_(of),
        in_(inputs),
        results_(results),
        sequence_(sequence),
        head_(head),
        batch_(of.offsets.empty() ? sequence : 0),
        value_head_(head / of.value_sharing) {}

  void run() {
    const bool packed = !of_.offsets.empty();
    const int begin = packed ? of_.offsets[sequence_] : 0;
    const int key_end = packed ? of_.offsets[sequence_ + 1] : of_.length;
    const int query_end = packed ? key_end : of_.queries();
    std::vector<Matrix> states{load(in_.kv, in_.z, of_.causal)};  // states[n] follows n tokens
    for (int t = begin; t < key_end; ++t) states.push_back(write(states.back(), t));
    Matrix grad = load(in_.grad_kv, in_.grad_z, of_.causal && head_ % of_.value_sharing == 0);
    for (int t = begin; !of_.causal && t < query_end; ++t) read(states.back(), grad, t);
    for (int t = key_end - 1; t >= begin; --t) {
      if (of_.causal) read(states[t - begin + 1], grad, t);
      write_backward(states[t - begin], grad, t);
    }
    for (int t = begin; of_.weighted && !of_.divided && t < key_end; ++t) {
      for (int n = 0; n < of_.rank; ++n) use_own_weight(t, begin + ((t - begin) ^ n));
    }
    if (!of_.causal) return;
    store(states.back(), results_.kv, results_.z, value_head_);
    store(grad, results_.grad_kv, results_.grad_z, head_);
  }

 private:
  Matrix load(const Array& kv, const Array& z, bool present) const {
    Matrix state(of_.key_dim, Vector(of_.value_dim + 1));
    for (int k = 0; present && k < of_.key_dim; ++k) {
      state[k] = kv.row(sequence_, value_head_, k);
      state[k].push_back(of_.normalize ? z.row(sequence_, value_head_, 0)[k] : 0);
    }
    return state;
  }

  void store(const Matrix& state, Array& kv, Array& z, int head) const {
    Vector last_column;
    for (int k = 0; k < of_.key_dim; ++k) {
      kv.set_row(sequence_, head, k, state[k]);
      last_column.push_back(state[k].back());
    }
    if (of_.normalize) z.set_row(sequence_, head, 0, last_column);
  }

  bool ignored(int t) const { return in_.mask[batch_ * of_.length + t] != 0; }
  Vector key(int t) const { return in_.key.row(batch_, head_ / of_.key_sharing, t); }
  Vector value_and_one(int t) const {
    Vector value = in_.value.row(batch_, value_head_, t);
    value.push_back(1);
    return value;
  }

  double beta(int t) const {
    const double given = in_.beta.row(batch_, value_head_, t)[0];
    return of_.largest_beta == 0 ? given : of_.largest_beta * sigmoid(given);
  }

  // A raw decay before its activation: a + dt_bias.
  Vector biased(int t) const {
    Vector x = in_.log_decay.row(batch_, value_head_, t);
    add_scaled(x, 1, in_.decay_bias.row(0, value_head_, 0));
    return x;
  }

  Vector log_decays(int t) const {
    if (!of_.has_raw_decay()) return in_.log_decay.row(batch_, value_head_, t);
    const double rate = std::exp(in_.log_rate.get(value_head_));
    Vector logs = biased(t);
    for (double& x : logs) {
      x = of_.decay_form == DecayForm::kBounded ? kLowerBound * sigmoid(rate * x)
                                                : -rate * std::log1p(std::exp(x));
    }
    return logs;
  }

  void add_to(Array& total, int batch, int row, const Vector& part) const {
    Vector sum = total.row(batch, value_head_, row);
    add_scaled(sum, 1, part);
    total.set_row(batch, value_head_, row, sum);
  }

  void raw_decay_backward(Vector grad, int t) {
    const double rate = std::exp(in_.log_rate.get(value_head_));
    const Vector x = biased(t);
    const Vector logs = log_decays(t);
    const bool bounded = of_.decay_form == DecayForm::kBounded;
    const double softplus_rate_grad = dot(grad, logs);
    for (std::size_t k = 0; k < x.size(); ++k)
      grad[k] *= bounded ? logs[k] * sigmoid(-rate * x[k]) * rate : -rate * sigmoid(x[k]);
    add_to(results_.grad_raw_decay, batch_, t, grad);
    add_to(results_.grad_decay_bias, 0, 0, grad);
    add_to(results_.grad_log_rate, 0, 0, {bounded ? dot(grad, x) : softplus_rate_grad});
  }

  Vector a(int t) const { return in_.a.row(batch_, head_, t); }
  Vector b(int t) const { return in_.b.row(batch_, head_, t); }

  double rate() const { return of_.weighted ? 0 : in_.rate.get(head_); }

  // Mamba-2's step size, and its slope.
  std::pair<double, double> step(int t) const {
    if (of_.weighted) return {in_.dt.row(batch_, head_, t)[0], 1};
    const StepSize rule = of_.step_size();
    const double dt = in_.dt.row(batch_, head_, t)[0] + (of_.bare_dt ? 0 : in_.bias.get(head_));
    const double size = rule.softplus ? std::log1p(std::exp(dt)) : dt;
    const double limited = std::clamp(size, rule.low, rule.high);
    const double slope = rule.softplus ? sigmoid(dt) : 1;
    return {limited, limited == size ? slope : 0};
  }

  double skip(int v) const {
    return of_.skip == Skip::kNone ? 0 : in_.skip.row(0, head_, 0)[v % of_.skip_width()];
  }

  Matrix decayed(Matrix state, int t) const {
    if (of_.decay == Decay::kNone && !of_.state_space) return state;
    const Vector logs =
        of_.state_space && !of_.weighted ? Vector{step(t).first * rate()} : log_decays(t);
    for (int k = 0; k < of_.key_dim; ++k)
      state[k] = scaled(std::exp(logs[k % logs.size()]), state[k]);
    return state;
  }

  Vector residual(const Matrix& state, int t) const {
    Vector residual = value_and_one(t);
    add_scaled(residual, -1, times(phi(of_.feature_map, key(t)), state));
    return residual;
  }

  Vector written(const Matrix& state, int t) const {
    if (of_.state_space) return scaled(step(t).first, value_and_one(t));
    return of_.delta ? scaled(beta(t), residual(state, t)) : value_and_one(t);
  }

  Matrix write(const Matrix& before, int t) const {
    if (ignored(t)) return before;
    Matrix state = decayed(before, t);
    add_outer(state, phi(of_.feature_map, key(t)), written(state, t));
    if (of_.low_rank) add_outer(state, b(t), times(a(t), before));
    return state;
  }

  // Takes the state's gradient back through a token's write and decay.
  void write_backward(const Matrix& before, Matrix& grad, int t) {
    if (ignored(t)) return;
    const Matrix state = decayed(before, t);
    const Vector features = phi(of_.feature_map, key(t));
    Vector key_grad = times(grad, written(state, t));
    Vector value_grad = times(features, grad);
    if (of_.delta) {
      const double beta_grad = dot(value_grad, residual(state, t));
      results_.grad_beta.set_row(batch_, head_, t, {beta_grad});
      if (of_.largest_beta != 0) {
        const double slope = beta(t) * (1 - beta(t) / of_.largest_beta);
        add_to(results_.grad_raw_beta, batch_, t, {beta_grad * slope});
      }
      value_grad = scaled(beta(t), value_grad);
      add_scaled(key_grad, -1, times(state, value_grad));
      add_outer(grad, features, scaled(-1, value_grad));
    }
    results_.grad_key.set_row(batch_, head_, t, phi_backward(of_.feature_map, key(t), key_grad));
    if (of_.state_space) return step_backward(state, grad, value_grad, t);
    results_.grad_value.set_row(batch_, head_, t, value_grad);
    if (of_.decay == Decay::kNone) return;
    Vector decay_grad(of_.decay_width());
    for (int k = 0; k < of_.key_dim; ++k)
      decay_grad[k % decay_grad.size()] += dot(grad[k], state[k]);
    results_.grad_log_decay.set_row(batch_, head_, t, decay_grad);
    if (of_.has_raw_decay()) raw_decay_backward(decay_grad, t);
    const Matrix after = std::exchange(grad, decayed(grad, t));
    if (!of_.low_rank) return;
    const Vector recalled_grad = times(b(t), after);
    results_.grad_a.set_row(batch_, head_, t, times(before, recalled_grad));
    results_.grad_b.set_row(batch_, head_, t, times(after, times(a(t), before)));
    add_outer(grad, a(t), recalled_grad);
  }

  // The rest of write_backward() for Mamba-2. read() has left the skip's part of dv.
  void step_backward(const Matrix& state, Matrix& grad, const Vector& written_grad, int t) {
    const auto [size, slope] = step(t);
    double decay_grad = 0;
    for (int k = 0; k < of_.key_dim; ++k) decay_grad += dot(grad[k], state[k]);
    const double size_grad = dot(written_grad, value_and_one(t)) + decay_grad * rate();
    results_.grad_dt.set_row(batch_, head_, t, {slope * size_grad});
    if (of_.weighted) {
      results_.grad_log_decay.set_row(batch_, head_, t, {decay_grad});
    } else {
      results_.grad_rate.set_row(batch_, head_, t, {size * decay_grad});
    }
    Vector value_grad = results_.grad_value.row(batch_, head_, t);
    add_scaled(value_grad, size, written_grad);
    results_.grad_value.set_row(batch_, head_, t, value_grad);
    grad = decayed(grad, t);
  }

  // Corrects the results for position i's reading of write j, which is of the same token. So far it
  // has read that write like any other, if it is not later.
  void use_own_weight(int i, int j) {
    if (ignored(i) || ignored(j)) return;
    const Vector query = in_.query.row(batch_, head_ / of_.query_sharing, i);
    const Vector upstream = in_.grad_out.row(batch_, head_, i);
    const Vector value = in_.value.row(batch_, value_head_, j);
    double decay = j <= i ? 1 : 0;
    for (int t = j + 1; t <= i; ++t) decay *= ignored(t) ? 1 : std::exp(log_decays(t)[0]);
    const double read = decay * step(j).first;
    const double lacking = of_.scale * (in_.own.row(batch_, head_, j)[0] - read);
    const double score = dot(query, key(j));
    const double score_grad = dot(upstream, value);
    const double term = of_.scale * score * score_grad;
    add_to(results_.out, batch_, i, scaled(lacking * score, value));
    add_to(results_.grad_value, batch_, j, scaled(lacking * score, upstream));
    add_to(results_.grad_query, batch_, i, scaled(lacking * score_grad, key(j)));
    add_to(results_.grad_key, batch_, j, scaled(lacking * score_grad, query));
    add_to(results_.grad_own, batch_, j, {term});
    add_to(results_.grad_dt, batch_, j, {-term * decay});
    for (int t = j + 1; t <= i; ++t) {
      if (!ignored(t)) add_to(results_.grad_log_decay, batch_, t, {-term * read});
    }
  }

  // Takes `out` through Mamba-2's skip and gate, and `upstream` back through them.
  void skip_and_gate(Vector& out, Vector& upstream, int t) {
    const Vector value = value_and_one(t);
    const Vector gate = in_.gate.row(batch_, head_, t);
    Vector gate_grad(of_.value_dim), value_grad(of_.value_dim);
    for (int v = 0; v < of_.value_dim; ++v) {
      out[v] += skip(v) * value[v];
      if (of_.gated) {
        const double open = sigmoid(gate[v]);
        gate_grad[v] = upstream[v] * out[v] * (open + gate[v] * open * (1 - open));
        out[v] *= gate[v] * open;
        upstream[v] *= gate[v] * open;
      }
      value_grad[v] = upstream[v] * skip(v);
    }
    Vector skip_grad = results_.grad_skip.row(batch_, head_, 0);
    for (std::size_t v = 0; v < skip_grad.size(); ++v) skip_grad[v] += upstream[v] * value[v];
    results_.grad_skip.set_row(batch_, head_, 0, skip_grad);
    results_.grad_gate.set_row(batch_, head_, t, gate_grad);
    results_.grad_value.set_row(batch_, head_, t, value_grad);
  }

  // The output and the query's gradient; adds to the state's gradient.
  void read(const Matrix& state, Matrix& grad, int t) {
    if (of_.masks_queries() && ignored(t)) return;
    const Vector query = in_.query.row(batch_, head_ / of_.query_sharing, t);
    const Vector features = phi(of_.feature_map, query);
    Vector out = times(features, state);
    const double divisor = of_.divided ? in_.divisor.row(batch_, head_, t)[0] : 1;
    const double denominator = of_.normalize ? of_.scale * out.back() + of_.eps : divisor;
    const double weight = denominator == 0 ? 0 : of_.scale / denominator;
    Vector upstream = in_.grad_out.row(batch_, head_, t);
    for (double& e : out) e *= weight;
    if (of_.divided)
      results_.grad_divisor.set_row(batch_, head_, t, {-dot(upstream, out) / divisor});
    for (double& e : upstream) e *= weight;
    if (of_.state_space) skip_and_gate(out, upstream, t);
    upstream.push_back(of_.normalize ? -dot(upstream, out) : 0);
    add_outer(grad, features, upstream);
    results_.out.set_row(batch_, head_, t, out);
    results_.grad_query.set_row(batch_, head_, t,
                                phi_backward(of_.feature_map, query, times(state, upstream)));
  }

  const Case& of_;
  const Inputs& in_;
  Results& results_;
  int sequence_;
  int head_;
  int batch_;
  int value_head_;
};

}  // namespace

Results run_reference(const Case& of, const Inputs& inputs) {
  Results results(of, DType::kFloat64);
  for (Array* array : {&results.out, &results.grad_query, &results.grad_key, &results.grad_value,
                       &results.grad_log_decay, &results.grad_beta, &results.grad_a,
                       &results.grad_b, &results.grad_dt, &results.grad_rate, &results.grad_gate,
                       &results.grad_own, &results.grad_divisor, &results.grad_raw_decay,
                       &results.grad_raw_beta, &results.grad_log_rate, &results.grad_decay_bias}) {
    for (std::size_t i = 0; i < array->size(); ++i) array->set(i, 0);
  }
  for (int sequence = 0; sequence < of.sequences(); ++sequence) {
    for (int head = 0; head < of.heads; ++head)
      Recurrence(of, inputs, results, sequence, head).run();
  }
  return results;
}

}  // namespace linattn::test
