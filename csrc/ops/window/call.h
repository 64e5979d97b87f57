// One call of windowed attention. docs/window.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string>

#include "base/dtype.h"
#include "ops/serving.h"

namespace linattn::ops::window {

// What the check has established.
struct Checked {
  DType dtype = DType::kFloat32;
  std::array<c10::SymInt, 4> out;
  std::array<c10::SymInt, 4> kv;
  std::array<c10::SymInt, 4> state_key;
  std::array<c10::SymInt, 4> state_value;

  c10::SymIntArrayRef z() const { return {kv.data(), 3}; }
  c10::SymIntArrayRef length() const { return {kv.data(), 1}; }
  std::array<c10::SymInt, 4> per_token(int numbers) const {
    return {out[0], out[1], out[2], numbers};
  }
};

// Tensors that the call does not have are undefined.
struct WindowCall final : RecurrentCall {
  at::Tensor query, key, value, kv, z, state_key, state_value, length;
  c10::SymInt window = 0;
  c10::SymInt sinks = 0;
  std::optional<std::string> feature_map;
  std::optional<double> softmax_scale;
  double linear_log_weight = 0;
  double eps = 0;
  at::Tensor key_padding_mask, head_log_weights;
  // What feature_map acts on in place of query, key and state_key. A step's state_key_features have
  // a row for each sequence, and not for each row of the pool.
  at::Tensor query_features, key_features, state_key_features;
  bool ring = false;  // see Problem::ring

  at::Tensor out, final_kv, final_z, final_key, final_value, final_length;
  at::Tensor near, far, mixes;  // see window/problem.h

  at::Tensor grad_out, grad_final_kv, grad_final_z, grad_final_key, grad_final_value;
  at::Tensor grad_query, grad_key, grad_value, grad_kv, grad_z, grad_state_key, grad_state_value;
  at::Tensor grad_head_log_weights, grad_query_features, grad_key_features, grad_state_key_features;

  Checked checked;

  const at::Tensor& linear_query() const {
    return query_features.defined() ? query_features : query;
  }

  // Whether key_features are those of the key that each token evicts, and not of its own.
  bool has_evicted_features() const {
    return form == Form::kStep && key_features.defined() && !state_key_features.defined();
  }

  void check() override;
  void allocate_results() override;
};

}  // namespace linattn::ops::window
