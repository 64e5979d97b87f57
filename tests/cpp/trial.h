// One call of the kernels: its description, its random inputs and its results.
#pragma once

#include <optional>

#include "array.h"
#include "backend.h"

namespace linattn::test {

using attention::DecayForm, attention::FeatureMap, attention::kL2NormEps, attention::kMaxDim,
    attention::Problem;

inline constexpr double kLowerBound = -0.5;  // of DecayForm::kBounded

enum class Decay : std::uint8_t { kNone, kPerToken, kPerChannel };

enum class Skip : std::uint8_t { kNone, kPerHead, kPerChannel };

struct Case {
  DType dtype = DType::kFloat32;
  int batch = 1;
  int heads = 2;  // of the output
  int length = 70;
  std::optional<int> query_length = std::nullopt;
  int key_dim = 16;
  int value_dim = 16;
  bool causal = true;  // a causal case has states as well
  FeatureMap feature_map = FeatureMap::kElu;
  bool normalize = true;
  double scale = 0.5;
  double eps = 1e-3;
  int query_sharing = 1;
  int key_sharing = 1;
  int value_sharing = 1;
  bool masked = false;  // ignored keys, values and gates hold NaN
  std::vector<std::int32_t> offsets = {};
  Decay decay = Decay::kNone;
  bool delta = false;
  bool low_rank = false;      // with a decay per channel, and neither phi nor z
  bool values_first = false;  // in the state that steps update
  bool ignores_queries = false;

  // Raw gates, for the delta rule. They have the tokens' dtype.
  DecayForm decay_form = DecayForm::kLog;
  std::uint8_t largest_beta = 0;

  // Mamba-2, through with_state_space(). The members after it count only then.
  bool state_space = false;
  Skip skip = Skip::kNone;
  bool gated = false;     // whether the output has a gate
  bool bare_dt = false;   // without bias, softplus and upper limit
  bool narrow = false;    // whether dt, A, the bias and D have the tokens' dtype
  bool weighted = false;  // own weights and a decay per token in place of A; see with_weights()
  bool divided = false;   // whether those have divisors in place of own weights
  int rank = 1;

  bool has_raw_decay() const { return decay_form != DecayForm::kLog; }
  bool masks_queries() const { return ignores_queries || low_rank || state_space; }
  int decay_width() const {
    return decay == Decay::kPerChannel ? key_dim : static_cast<int>(decay);
  }
  int skip_width() const { return skip == Skip::kPerChannel ? value_dim : static_cast<int>(skip); }
  StepSize step_size() const { return bare_dt ? StepSize{} : StepSize{true, 0.02, 0.3}; }
  int queries() const { return query_length.value_or(length); }
  int sequences() const { return offsets.empty() ? batch : static_cast<int>(offsets.size()) - 1; }
};

inline Case with_state_space(Case of) {
  of.state_space = true;
  of.feature_map = FeatureMap::kIdentity;
  of.normalize = false;
  of.scale = 1;
  of.value_sharing = 1;
  return of;
}

inline Case with_weights(Case of) {
  Case weighted = with_state_space(of);
  weighted.weighted = weighted.bare_dt = true;
  weighted.decay = Decay::kPerToken;
  weighted.scale = of.scale;
  return weighted;
}

inline Case with_low_rank(Case of) {
  of.low_rank = true;
  of.decay = Decay::kPerChannel;
  of.feature_map = FeatureMap::kIdentity;
  of.normalize = false;
  of.query_sharing = of.key_sharing = of.value_sharing = 1;
  return of;
}

// The case under each update rule but the plain one.
inline std::vector<Case> with_gates(Case of) {
  std::vector<Case> cases{with_low_rank(of)};
  for (const bool delta : {false, true}) {
    for (const Decay decay : {Decay::kNone, Decay::kPerToken, Decay::kPerChannel}) {
      of.decay = decay;
      of.delta = delta;
      if (delta) of.feature_map = FeatureMap::kL2Norm;
      if (delta) of.normalize = false;
      if (delta || decay != Decay::kNone) cases.push_back(of);
    }
  }
  return cases;
}

struct Inputs {
  explicit Inputs(const Case& of);

  Array query, key, value, kv, z, log_decay, beta, a, b;
  Array dt, rate, bias, skip, gate, own, divisor;
  Array log_rate, decay_bias;
  Array grad_out, grad_kv, grad_z;
  std::vector<char> mask;
};

// Gradients have one head per output head, unless the kernels sum those of the query and the key.
struct Results {
  Results(const Case& of, DType dtype);
  bool operator==(const Results&) const = default;

  Array out, kv, z;
  Array grad_query, grad_key, grad_value, grad_kv, grad_z, grad_log_decay, grad_beta;
  Array grad_a, grad_b;
  Array grad_dt, grad_rate, grad_gate, grad_own, grad_divisor;
  Array grad_skip;  // [B, H, 1, V], the sum of the shares
  Array grad_raw_decay, grad_raw_beta, grad_log_rate, grad_decay_bias;  // like their operands
};

// With the last two dimensions swapped.
Array transposed(const Array& array);

// A forward call into `results`, without an initial state.
Problem describe(const Case& of, Inputs& inputs, Results& results);

// The forward and the backward call.
Results run(const Backend& backend, const Case& of, Inputs& inputs);

// The forward results alone, from one step per token, or per `tokens`, which divides the length.
Results run_steps(const Backend& backend, const Case& of, Inputs& inputs);
Results run_steps_on(const Pool& pool, const Backend& backend, const Case& of, Inputs& inputs,
                     int tokens = 1);

// The recurrence and its derivative in float64, token by token.
Results run_reference(const Case& of, const Inputs& inputs);

}  // namespace linattn::test
