// The public C++ calls.
#include "linattn/window.h"
#include "ops/check.h"
#include "ops/public_call.h"
#include "ops/signature.h"
#include "ops/window/call.h"
#include "ops/window/operator.h"

namespace linattn {
namespace {

ops::window::WindowCall call_as(ops::Form form, const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, const WindowState& state,
                                std::int64_t window, const WindowOptions& options) {
  LINATTN_REQUIRE(state.sinks.value_or(options.sinks) == options.sinks,
                  "the state was made with sinks=", state.sinks.value_or(0),
                  ", got sinks=", options.sinks);
  ops::window::WindowCall call;
  call.query = query;
  call.key = key;
  call.value = value;
  call.kv = state.kv;
  call.z = state.z;
  call.state_key = state.key;
  call.state_value = state.value;
  call.length = state.length;
  call.window = window;
  call.sinks = options.sinks;
  call.feature_map = options.feature_map;
  call.softmax_scale = options.softmax_scale;
  call.linear_log_weight = options.linear_log_weight;
  call.eps = options.eps;
  call.key_padding_mask = options.key_padding_mask;
  call.head_log_weights = options.head_log_weights;
  call.query_features = options.query_features;
  call.key_features = options.key_features;
  call.state_key_features = options.state_key_features;
  call.ring = options.ring;
  ops::dispatch_recurrent(ops::window::get_operator()[form], call, options);
  return call;
}

}  // namespace

at::Tensor windowed_attention(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, std::int64_t window,
                              const WindowOptions& options) {
  return call_as(ops::Form::kPlain, query, key, value, {}, window, options).out;
}

std::tuple<at::Tensor, WindowState> windowed_attention_with_state(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const std::optional<WindowState>& state, std::int64_t window, const WindowOptions& options) {
  const auto call = call_as(ops::Form::kWithState, query, key, value, state.value_or(WindowState{}),
                            window, options);
  return {call.out,
          {call.final_kv, call.final_z, call.final_key, call.final_value, call.final_length,
           options.sinks}};
}

at::Tensor windowed_decode_step(const at::Tensor& query, const at::Tensor& key,
                                const at::Tensor& value, WindowState& state, std::int64_t window,
                                const WindowOptions& options) {
  return call_as(ops::Form::kStep, query, key, value, state, window, options).out;
}

}  // namespace linattn
