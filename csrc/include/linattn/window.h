// Windowed attention. These calls are those of the Python package, and go through the same
// operators, autograd included. docs/window.md describes the arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <tuple>

#include "linattn/export.h"
#include "linattn/serving.h"

namespace linattn {

// New options are only ever added at the end. An undefined tensor means none, here and below.
struct WindowOptions {
  std::int64_t sinks = 0;
  std::optional<std::string> feature_map = "elu";  // none leaves the linear part out
  std::optional<double> softmax_scale = std::nullopt;
  double linear_log_weight = 0;
  double eps = 1e-6;
  at::Tensor key_padding_mask = {};
  at::Tensor cu_seqlens = {};
  at::Tensor slots = {};             // only for the step
  at::Tensor head_log_weights = {};  // [heads], added to linear_log_weight
  // For features of your own, with feature_map "identity": those of query, key and state.key. A
  // step's state_key_features have a row for each sequence. Without them, its key_features are
  // those of the key that each token pushes out of the window.
  at::Tensor query_features = {};
  at::Tensor key_features = {};
  at::Tensor state_key_features = {};
  // Only for the step: it turns the window's rows as a ring, as Python's does, and moves none.
  bool ring = false;
  Serving serving = {};
};

// kv is [N, H, F, V] and z is [N, H, F], for F features. key is [N, Hk, sinks + window, K] and
// value is [N, H, sinks + window, V]. length is int64 [N]. A state that knows its sinks, as a
// returned one does, is refused by a call with another number of them.
struct WindowState {
  at::Tensor kv;
  at::Tensor z;
  at::Tensor key;
  at::Tensor value;
  at::Tensor length;
  std::optional<std::int64_t> sinks = std::nullopt;
};

// query is [B, Hq, T, K], key is [B, Hk, T, K] and value is [B, H, T, V].
// The output is [B, max(Hq, H), T, V].
LINATTN_API at::Tensor windowed_attention(const at::Tensor& query, const at::Tensor& key,
                                          const at::Tensor& value, std::int64_t window,
                                          const WindowOptions& options = {});

// Continues from `state`, which it leaves alone, and returns the output and the new state.
LINATTN_API std::tuple<at::Tensor, WindowState> windowed_attention_with_state(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const std::optional<WindowState>& state, std::int64_t window,
    const WindowOptions& options = {});

// Any number of tokens. Updates `state` in place, and is not differentiable.
LINATTN_API at::Tensor windowed_decode_step(const at::Tensor& query, const at::Tensor& key,
                                            const at::Tensor& value, WindowState& state,
                                            std::int64_t window, const WindowOptions& options = {});

}  // namespace linattn
