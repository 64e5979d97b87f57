// One call of linear attention. docs/interface.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>

#include "attention/problem.h"
#include "ops/serving.h"

namespace linattn::ops::attention {

using linattn::attention::FeatureMap;

// What the check has established.
struct Checked {
  DType dtype = DType::kFloat32;
  FeatureMap feature_map = FeatureMap::kElu;
  std::array<c10::SymInt, 4> out;
  std::array<c10::SymInt, 4> kv;
  std::array<c10::SymInt, 3> z;
  // AttentionCall::saved holds checkpoints as bytes, or else the centre. Without either, the last
  // size of this shape is 0.
  bool has_checkpoints = false;
  std::array<c10::SymInt, 3> saved;
};

// The heads that kernels run on: the output's, or without any query only the state's.
int count_kernel_heads(const at::Tensor& query, const at::Tensor& value);

// Mamba-2's operands, or their gradients; see attention/state_space.h. dt, own and divisor are
// [B, H, T], rate and bias are [H], and skip is [H] or [1, H, 1, V].
struct StateSpaceTensors {
  at::Tensor dt = {}, rate = {}, bias = {}, skip = {}, gate = {}, own = {}, divisor = {};
};

// A_log and dt_bias, or their gradients; see attention/raw_gates.h. Each is [H] or [1, H, 1, K].
struct RawGateWeights {
  at::Tensor log_rate, bias;
};

// Tensors that the call does not have are undefined.
// A table with other names or layouts derives from it, and sets these members to views.
struct AttentionCall : RecurrentCall {
  at::Tensor query, key, value, kv, z;
  bool is_causal = true;  // as the calls with a state are
  std::string feature_map;
  bool normalize = true;
  double eps = 0;
  std::optional<double> scale;
  at::Tensor key_padding_mask, log_decay, beta;
  at::Tensor low_rank_a, low_rank_b;
  StateSpaceTensors state_space;
  StepSize step_size;
  bool rate_is_log = false;
  std::int64_t rank = 1;
  at::Tensor bonus;                        // [1, heads, 1, K]
  linattn::attention::RawGates raw_gates;  // its options; the adapter adds the weights
  RawGateWeights raw_weights;
  bool ignores_queries = false;

  at::Tensor out, final_kv, final_z;
  at::Tensor saved;  // what kForward leaves for kBackward

  at::Tensor grad_out, grad_final_kv, grad_final_z;
  bool wants_decay_grad = false;
  at::Tensor grad_query, grad_key, grad_value, grad_kv, grad_z, grad_log_decay, grad_beta;
  at::Tensor grad_low_rank_a, grad_low_rank_b;
  StateSpaceTensors grad_state_space;
  at::Tensor grad_bonus;  // [heads, K]
  RawGateWeights grad_raw_weights;

  // For an operator that runs this one as a part of itself; see Problem.
  at::Tensor denominators, blends;

  Checked checked;

  void check() override;
  void allocate_results() override;

  // Sets the state, and the options that the C++ calls of the named models share.
  template <class ModelOptions>
  void take(const at::Tensor& state, const ModelOptions& options) {
    kv = state;
    scale = options.scale;
    key_padding_mask = options.key_padding_mask;
  }
};

// If a call that `saves` gets the gated CUDA kernels, makes `checked.saved` the shape of their
// checkpoints. It needs the call's operands, and the rest of `checked`.
void plan_checkpoints(AttentionCall& call);
at::ScalarType saved_dtype(const AttentionCall& call);

// Pieces of every such table's check.
FeatureMap parse_feature_map(const std::string& name);
void check_eps(double eps);
void check_scale(std::optional<double> scale);
void check_heads_and_width(const char* name, const at::Tensor& tensor, const char* layout,
                           int head_dimension = 1);
void check_shared_heads(const c10::SymInt& query, const c10::SymInt& key, const c10::SymInt& value);
// Refuses a state unless it has the state dtype for `tokens`, or in a step that of a pool.
void check_state_dtype(const char* name, const at::Tensor& state, const Call& call,
                       const at::Tensor& tokens);
// A kv or its gradient, if it is defined: its dtype, and its shape against `checked.kv`.
void check_kv(const char* name, const at::Tensor& kv, const AttentionCall& call,
              const at::Tensor& tokens);
// The dtypes, heads and widths of the three, and the lengths of key and value.
void check_operands(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value);

}  // namespace linattn::ops::attention
