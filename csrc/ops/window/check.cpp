#include "ops/check.h"

#include <cmath>

#include "ops/attention/call.h"
#include "ops/window/call.h"
#include "window/problem.h"

namespace linattn::ops::window {
namespace {

void check_options(const WindowCall& call) {
  LINATTN_REQUIRE(holds(call.window.sym_ge(0)), "window must not be negative, got ", call.window);
  LINATTN_REQUIRE(holds(call.sinks.sym_ge(0)), "sinks must not be negative, got ", call.sinks);
  LINATTN_REQUIRE(std::isfinite(call.softmax_scale.value_or(1)),
                  "softmax_scale must be finite, got ", call.softmax_scale.value_or(1));
  attention::check_eps(call.eps);
  LINATTN_REQUIRE(!call.feature_map || attention::parse_feature_map(*call.feature_map) !=
                                           attention::FeatureMap::kL2Norm,
                  "windowed attention needs non-negative features, got feature_map='l2norm'");
}

// Sizes too large to add are fine as long as no state is made.
c10::SymInt addable(const c10::SymInt& size) {
  constexpr std::int64_t kMost = std::int64_t{1} << 60;
  return size.maybe_as_int().value_or(0) > kMost ? kMost : size;
}

void check_tokens(const WindowCall& call) {
  static_assert(linattn::attention::kMaxDim <= linattn::window::kMaxWidth);
  attention::check_operands(call.query, call.key, call.value);
  const c10::SymInt length = call.key.sym_size(2);
  LINATTN_REQUIRE(holds(call.query.sym_size(2).sym_eq(length)), "query must have key's length, ",
                  length, ", in a causal call, got ", call.query.sym_size(2));
  check_key_padding_mask(call.key_padding_mask, call.key.sym_size(0), length);
}

// Gives their number.
c10::SymInt check_features(const WindowCall& call) {
  const bool has_key_features = call.key_features.defined();
  const bool needs_those_of_state =
      has_key_features && call.state_key.defined() && !call.has_evicted_features();
  LINATTN_REQUIRE(call.state_key_features.defined() == needs_those_of_state,
                  "state_key_features must be given exactly when key_features and a state are");
  if (!call.feature_map) {
    LINATTN_REQUIRE(!call.query_features.defined() && !has_key_features,
                    "query_features and key_features need a feature_map, got None");
    return 0;
  }
  attention::check_heads_and_width("query_features", call.linear_query(), "[B, Hq, T, F]");
  c10::SymInt count = call.linear_query().sym_size(3);
  const auto check = [&](const char* name, const at::Tensor& features, const char* layout,
                         const at::Tensor& of, const c10::SymInt& rows) {
    if (!features.defined()) return;
    check_dtype(name, features, call.query.scalar_type());
    check_shape(name, features, layout, {rows, of.sym_size(1), of.sym_size(2), count});
  };
  const c10::SymInt batch = call.query.sym_size(0);
  check("query_features", call.query_features, "[B, Hq, T, F]", call.query, batch);
  check("key_features", has_key_features ? call.key_features : call.key, "[B, Hk, T, F]", call.key,
        batch);
  check("state_key_features", call.state_key_features, "[N, Hk, sinks + window, F]", call.state_key,
        call.cu_seqlens.defined() ? call.cu_seqlens.sym_size(0) - 1 : batch);
  return count;
}

void check_weights(const WindowCall& call) {
  const at::Tensor& weights = call.head_log_weights;
  if (!weights.defined()) return;
  kernel_dtype("linear_log_weight", weights);
  const c10::SymInt& heads = call.checked.out[1];
  LINATTN_REQUIRE(weights.dim() == 1 && (weights.sym_size(0) == heads || weights.sym_size(0) == 1 ||
                                         weights.sym_size(0) == call.value.sym_size(1)),
                  "linear_log_weight must have shape [", heads, "], got ", weights.sym_sizes());
}

// Checks a part of a state, if it is given. Those of a pool all have the dtype of its kv.
void check_part(const WindowCall& call, const char* name, const at::Tensor& part,
                const char* layout, c10::SymIntArrayRef shape) {
  if (!part.defined()) return;
  const bool is_pool = call.form == Form::kStep;
  check_dtype(name, part, is_pool ? call.kv.scalar_type() : state_dtype_for(call.query));
  LINATTN_REQUIRE(has_shape(part, shape), name, " must have shape ", shape, ", which is ", layout,
                  ", got ", part.sym_sizes());
}

void check_window_rows(const WindowCall& call) {
  if (call.state_key.defined()) {
    LINATTN_REQUIRE_TYPE(
        call.state_value.scalar_type() != at::kDouble || call.query.scalar_type() == at::kDouble,
        "state must be float32 for these inputs, got float64");
    check_dtype("state.length", call.length, at::kLong);
  }
  if (call.form == Form::kStep) check_pool_dtype("state.kv", call.kv, state_dtype_for(call.query));
  check_part(call, "state.key", call.state_key, "[N, Hk, sinks + window, K]",
             call.checked.state_key);
  check_part(call, "state.value", call.state_value, "[N, H, sinks + window, V]",
             call.checked.state_value);
  if (call.length.defined()) check_shape("state.length", call.length, "[N]", call.checked.length());
}

void check_backward(const WindowCall& call) {
  const Checked& checked = call.checked;
  const auto check_like_out = [&](const char* name, const at::Tensor& x) {
    check_dtype(name, x, call.query.scalar_type());
    check_shape(name, x, "[B, heads, T, V]", checked.out);
  };
  check_like_out("grad_out", call.grad_out);
  check_like_out("near", call.near);
  if (call.feature_map) check_like_out("far", call.far);
  check_part(call, "mixes", call.mixes, "[B, heads, T, 4]", checked.per_token(4));
  check_part(call, "grad_kv", call.grad_final_kv, "[N, H, F, V]", checked.kv);
  check_part(call, "grad_z", call.grad_final_z, "[N, H, F]", checked.z());
  check_part(call, "grad_state_key", call.grad_final_key, "[N, Hk, sinks + window, K]",
             checked.state_key);
  check_part(call, "grad_state_value", call.grad_final_value, "[N, H, sinks + window, V]",
             checked.state_value);
}

}  // namespace

void WindowCall::check() {
  checked.dtype = kernel_dtype("query", query);
  check_options(*this);
  check_tokens(*this);
  const auto q = query.sym_sizes();
  const auto v = value.sym_sizes();
  const c10::SymInt sequences = check_sequences(q[0], kv);
  const c10::SymInt rows = addable(sinks) + addable(window);
  checked.out = {q[0], q[1] < v[1] ? v[1] : q[1], q[2], v[3]};
  checked.state_key = {sequences, key.sym_size(1), rows, q[3]};
  checked.state_value = {sequences, v[1], rows, v[3]};
  checked.kv = {sequences, v[1], 0, v[3]};
  check_window_rows(*this);
  checked.kv[2] = check_features(*this);
  check_part(*this, "state.kv", kv, "[N, H, F, V]", checked.kv);
  check_part(*this, "state.z", z, "[N, H, F]", checked.z());
  check_weights(*this);
  if (form == Form::kBackward) check_backward(*this);
}

}  // namespace linattn::ops::window
