#include "ops/check.h"

#include <cmath>

#include "ops/attention/call.h"

namespace linattn::ops::attention {
namespace {

using linattn::attention::kMaxDim;

void check_options(const AttentionCall& call) {
  LINATTN_REQUIRE(!call.normalize || call.checked.feature_map != FeatureMap::kL2Norm,
                  "normalize=True needs non-negative features, got feature_map='l2norm'; "
                  "pass normalize=False");
  check_eps(call.eps);
  check_scale(call.scale);
  LINATTN_REQUIRE(!call.beta.defined() || !call.normalize,
                  "beta (the delta rule) needs normalize=False, got True");
}

void check_tokens(const AttentionCall& call) {
  check_operands(call.query, call.key, call.value);
  const auto query = call.query.sym_sizes();
  const auto key = call.key.sym_sizes();
  if (call.is_causal || call.cu_seqlens.defined()) {
    LINATTN_REQUIRE(holds(query[2].sym_eq(key[2])), "query must have key's length, ", key[2],
                    ", in a ", call.is_causal ? "causal" : "packed", " call, got ", query[2]);
  }
  check_key_padding_mask(call.key_padding_mask, key[0], key[2]);
}

void check_gates(const AttentionCall& call) {
  const auto check_use = [&](const char* name, const at::Tensor& gate) {
    LINATTN_REQUIRE(call.is_causal, name, " needs is_causal=True, got False");
    check_gate_dtype(name, gate, call.query);
  };
  const auto value = call.value.sym_sizes();
  const std::array sizes{value[0], value[1], value[2], call.key.sym_size(3)};
  const c10::SymIntArrayRef per_channel = sizes;
  if (const at::Tensor& gate = call.log_decay; gate.defined()) {
    check_use("log_decay", gate);
    const std::int64_t rank = gate.dim();
    LINATTN_REQUIRE(rank == 1 || rank == 3 || rank == 4,
                    "log_decay must have shape [H], [B, H, T] or [B, H, T, K], got ",
                    gate.sym_sizes());
    if (rank == 1) check_shape("log_decay", gate, "[H]", {value[1]});
    if (rank == 3) check_shape("log_decay", gate, "[B, H, T]", per_channel.slice(0, 3));
    if (rank == 4) check_shape("log_decay", gate, "[B, H, T, K]", per_channel);
  }
  if (call.beta.defined()) {
    check_use("beta", call.beta);
    check_shape("beta", call.beta, "[B, H, T]", per_channel.slice(0, 3));
  }
}

// For the state, and for the final state's gradient.
void check_state(const AttentionCall& call, const char* kv_name, const at::Tensor& kv,
                 const char* z_name, const at::Tensor& z) {
  check_kv(kv_name, kv, call, call.query);
  if (z.defined()) {
    check_dtype(z_name, z, kv.defined() ? kv.scalar_type() : state_dtype_for(call.query));
    check_shape(z_name, z, call.normalize ? "[N, H, K]" : "[N, H, 0] (normalize=False)",
                call.checked.z);
  }
}

void check_backward(const AttentionCall& call) {
  check_dtype("grad_out", call.grad_out, call.query.scalar_type());
  check_shape("grad_out", call.grad_out, "[B, heads, Tq, V]", call.checked.out);
  check_dtype("centre", call.saved, saved_dtype(call));
  check_shape("centre", call.saved,
              call.checked.has_checkpoints ? "[B, heads, bytes]" : "[N, heads, V]",
              call.checked.saved);
  check_state(call, "grad_kv", call.grad_final_kv, "grad_z", call.grad_final_z);
}

void derive_shapes(AttentionCall& call) {
  const auto query = call.query.sym_sizes();
  const auto value = call.value.sym_sizes();
  const c10::SymInt sequences = call.check_sequences(query[0], call.kv);
  const c10::SymInt& heads = query[1] < value[1] ? value[1] : query[1];
  call.checked.out = {query[0], heads, query[2], value[3]};
  call.checked.kv = {sequences, value[1], query[3], value[3]};
  call.checked.z = {sequences, value[1], call.normalize ? query[3] : 0};
  call.checked.saved = {sequences, heads, call.normalize ? value[3] * query[2].min(1) : 0};
}

}  // namespace

FeatureMap parse_feature_map(const std::string& name) {
  if (name == "elu") return FeatureMap::kElu;
  if (name == "relu") return FeatureMap::kRelu;
  if (name == "identity" || name == kUncastFeatures) return FeatureMap::kIdentity;
  LINATTN_REQUIRE(name == "l2norm",
                  "feature_map must be 'elu', 'relu', 'identity' or 'l2norm', got '", name, "'");
  return FeatureMap::kL2Norm;
}

void check_eps(double eps) {
  LINATTN_REQUIRE(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, got ", eps);
}

void check_scale(std::optional<double> scale) {
  LINATTN_REQUIRE(std::isfinite(scale.value_or(1)), "scale must be finite, got ",
                  scale.value_or(1));
}

void check_heads_and_width(const char* name, const at::Tensor& tensor, const char* layout,
                           int head_dimension) {
  check_rank(name, tensor, layout, 4);
  const auto sizes = tensor.sym_sizes();
  LINATTN_REQUIRE(holds(sizes[head_dimension].sym_ge(1)), name,
                  " must have at least one head, got shape ", sizes);
  LINATTN_REQUIRE(holds(sizes[3].sym_ge(1)) && holds(sizes[3].sym_le(kMaxDim)), name,
                  "'s last size must be from 1 to ", kMaxDim, ", got ", sizes[3]);
}

void check_state_dtype(const char* name, const at::Tensor& state, const Call& call,
                       const at::Tensor& tokens) {
  (call.form == Form::kStep ? check_pool_dtype : check_dtype)(name, state, state_dtype_for(tokens));
}

void check_kv(const char* name, const at::Tensor& kv, const AttentionCall& call,
              const at::Tensor& tokens) {
  if (!kv.defined()) return;
  check_state_dtype(name, kv, call, tokens);
  check_shape(name, kv, "[N, H, K, V]", call.checked.kv);
}

void check_shared_heads(const c10::SymInt& query, const c10::SymInt& key,
                        const c10::SymInt& value) {
  LINATTN_REQUIRE(value % key == 0, "key's heads must divide value's ", value, ", got ", key);
  LINATTN_REQUIRE(value % query == 0 || query % value == 0, "query's heads must divide value's ",
                  value, " or be a multiple of them, got ", query);
}

void check_operands(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  check_heads_and_width("query", query, "[B, Hq, Tq, K]");
  check_heads_and_width("key", key, "[B, Hk, T, K]");
  check_heads_and_width("value", value, "[B, H, T, V]");
  check_dtype("key", key, query.scalar_type());
  check_dtype("value", value, query.scalar_type());

  const auto q = query.sym_sizes();
  const auto k = key.sym_sizes();
  const auto v = value.sym_sizes();
  check_shape("key", key, "[B, Hk, T, K]", {q[0], k[1], k[2], q[3]});
  check_shape("value", value, "[B, H, T, V]", {q[0], v[1], k[2], v[3]});
  check_shared_heads(q[1], k[1], v[1]);
}

void AttentionCall::check() {
  checked.dtype = kernel_dtype("query", query);
  checked.feature_map = parse_feature_map(feature_map);
  check_options(*this);
  check_tokens(*this);
  derive_shapes(*this);
  check_gates(*this);
  check_state(*this, "state.kv", kv, "state.z", z);
  plan_checkpoints(*this);
  if (form == Form::kBackward) check_backward(*this);
}

}  // namespace linattn::ops::attention
