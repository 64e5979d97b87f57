// The operator behind RetNet, GLA, Gated DeltaNet and KDA: causal attention without a normaliser,
// with tokens first and in those models' names. It alone takes raw gates.
#include "ops/attention/gated.h"
#include "ops/aliases.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/attention/operator.h"
#include "ops/check.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops::attention {
namespace {

using linattn::attention::DecayForm;

at::Tensor heads_first(const at::Tensor& x) {
  return x.defined() && x.dim() > 1 ? transposed(x, 1, 2) : x;
}

}  // namespace

at::Tensor GatedCall::empty_gate_grad(const at::Tensor& gate, bool is_raw) {
  if (is_raw || !gate.defined() || gate.dim() == 1) return empty_like_given(gate);
  return empty_like_given(heads_first(gate)).transpose(1, 2);
}

void GatedCall::check() {
  checked.dtype = kernel_dtype(q_name, q);
  checked.feature_map = l2norm ? FeatureMap::kL2Norm : FeatureMap::kIdentity;
  normalize = false;
  ignores_queries = true;
  check_scale(scale);
  check_tokens();
  const auto sizes = v.sym_sizes();
  const c10::SymInt query_heads = q.sym_size(2);
  const c10::SymInt& heads = query_heads < sizes[2] ? sizes[2] : query_heads;
  const c10::SymInt rows = check_sequences(sizes[0], kv);
  checked.out = {sizes[0], heads, sizes[1], sizes[3]};
  checked.kv = {rows, sizes[2], q.sym_size(3), sizes[3]};
  checked.saved = {rows, heads, 0};
  check_gates();
  check_raw_gates();
  check_kv("state", kv, *this, q);
  // plan_checkpoints() reads these operands' widths. They become views once their storage has been
  // checked.
  query = q;
  key = k;
  value = v;
  log_decay = g;
  beta = b;
  plan_checkpoints(*this);
  if (form != Form::kBackward) return;
  check_dtype("saved", saved, saved_dtype(*this));
  check_shape("saved", saved, "[B, heads, bytes]", checked.saved);
  check_dtype("grad_out", grad_y, q.scalar_type());
  check_shape("grad_out", grad_y, "[B, T, heads, V]", {sizes[0], sizes[1], heads, sizes[3]});
  check_kv("grad_state", grad_final_kv, *this, q);
}

void GatedCall::check_tokens() const {
  check_heads_and_width(q_name, q, "[B, T, Hq, K]", 2);
  check_heads_and_width("k", k, "[B, T, Hk, K]", 2);
  check_heads_and_width("v", v, "[B, T, H, V]", 2);
  check_dtype("k", k, q.scalar_type());
  check_dtype("v", v, q.scalar_type());
  const auto sizes = q.sym_sizes();
  check_shape("k", k, "[B, T, Hk, K]", {sizes[0], sizes[1], k.sym_size(2), sizes[3]});
  check_shape("v", v, "[B, T, H, V]", {sizes[0], sizes[1], v.sym_size(2), v.sym_size(3)});
  check_shared_heads(sizes[2], k.sym_size(2), v.sym_size(2));
  check_key_padding_mask(key_padding_mask, sizes[0], sizes[1]);
}

void GatedCall::check_gates() const {
  const std::array sizes{v.sym_size(0), v.sym_size(1), v.sym_size(2), q.sym_size(3)};
  const c10::SymIntArrayRef per_channel = sizes;
  if (g.defined()) {
    check_gate_dtype(g_name, g, q);
    if (g.dim() == 1 && !raw_decay) {
      check_shape(g_name, g, "[H]", per_channel.slice(2, 1));
    } else if (g.dim() == 4) {
      check_shape(g_name, g, "[B, T, H, K]", per_channel);
    } else {
      check_shape(g_name, g, "[B, T, H]", per_channel.slice(0, 3));
    }
  }
  if (!b.defined()) return;
  check_gate_dtype("beta", b, q);
  check_shape("beta", b, "[B, T, H]", per_channel.slice(0, 3));
}

void GatedCall::check_raw_gates() {
  LINATTN_REQUIRE(raw_beta || !doubles_beta, "allow_neg_eigval needs use_beta_sigmoid_in_kernel");
  LINATTN_REQUIRE(b.defined() || !(raw_beta || raw_decay), "raw gates need beta, got None");
  raw_gates.largest_beta = raw_beta ? 1 + doubles_beta : 0;
  if (!raw_decay) {
    LINATTN_REQUIRE(!A_log.defined() && !dt_bias.defined() && !lower_bound,
                    "A_log, dt_bias and lower_bound need use_gate_in_kernel");
    return;
  }
  LINATTN_REQUIRE(g.defined(), "use_gate_in_kernel needs g, got None");
  LINATTN_REQUIRE(std::isfinite(lower_bound.value_or(0)), "lower_bound must be finite, got ",
                  lower_bound.value_or(0));
  raw_gates.decay = lower_bound ? DecayForm::kBounded : DecayForm::kSoftplus;
  raw_gates.lower_bound = lower_bound.value_or(0);
  const c10::SymInt heads = v.sym_size(2);
  if (A_log.defined()) {
    check_gate_dtype("A_log", A_log, q);
    check_shape("A_log", A_log, "[H]", {heads});
  }
  if (!dt_bias.defined()) return;
  const bool per_channel = g.dim() == 4;
  check_gate_dtype("dt_bias", dt_bias, q);
  check_shape("dt_bias", dt_bias, per_channel ? "[H * K]" : "[H]",
              {per_channel ? heads * g.sym_size(3) : heads});
}

void GatedCall::allocate_results() {
  const auto empty_in_order = [](const at::Tensor& x) {
    return empty_in_order_of(x, x.sym_sizes());
  };
  if (form == Form::kBackward) {
    grad_q = empty_in_order(q);
    grad_k = empty_in_order(k);
    grad_v = empty_in_order(v);
    if (wants_decay_grad || raw_decay) grad_g = empty_gate_grad(g, raw_decay);
    grad_b = empty_gate_grad(b, raw_beta);
    if (kv.defined()) grad_kv = empty_in_state_dtype(q, checked.kv);
    grad_A_log = empty_like_given(A_log);
    grad_dt_bias = empty_like_given(dt_bias);
  } else {
    const auto& [batch, heads, length, width] = checked.out;
    y = empty_in_order_of(q, {batch, length, heads, width});
    if (returns_state) final_kv = empty_in_state_dtype(q, checked.kv);
    if (form == Form::kForward)
      saved = at::empty_symint(checked.saved, q.options().dtype(saved_dtype(*this)));
  }
  view_as_attention();
}

void GatedCall::view_as_attention() {
  const auto by_head = [&](const at::Tensor& bias) {
    if (!bias.defined() || g.dim() != 4) return bias;
    return bias.view_symint({1, g.sym_size(2), 1, g.sym_size(3)});
  };
  for (at::Tensor* tokens : {&query, &key, &value, &log_decay, &beta})
    *tokens = heads_first(*tokens);
  raw_weights = {A_log, by_head(dt_bias)};
  out = heads_first(y);
  grad_out = heads_first(grad_y);
  grad_query = heads_first(grad_q);
  grad_key = heads_first(grad_k);
  grad_value = heads_first(grad_v);
  grad_log_decay = heads_first(grad_g);
  grad_beta = heads_first(grad_b);
  grad_raw_weights = {grad_A_log, by_head(grad_dt_bias)};
}

Operator& gated_operator() {
  using C = GatedCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"gated_attention", "gated_attention_with_state", "gated_attention_step",
              "_gated_attention_forward", "_gated_attention_backward"},
    .make_call = make_call<C>,
    .arguments = with_serving({
      {.name = "q", .member = &C::q, .gradient = &C::grad_q, .autocast = kLower},
      {.name = "k", .member = &C::k, .gradient = &C::grad_k, .autocast = kLower},
      {.name = "v", .member = &C::v, .gradient = &C::grad_v, .autocast = kLower},
      {.name = "state", .member = &C::kv, .is_state = true, .gradient = &C::grad_kv},
      {.name = "g", .member = &C::g, .default_value = "None", .gradient = &C::grad_g,
       .wanted = {"wants_decay_grad", &C::wants_decay_grad}, .autocast = kLowerOrFloat32,
       .batch_rank = 3},
      {.name = "beta", .member = &C::b, .default_value = "None", .gradient = &C::grad_b,
       .autocast = kLowerOrFloat32},
      {.name = "scale", .member = &C::scale, .default_value = "None"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
      {.name = "use_qk_l2norm_in_kernel", .member = &C::l2norm, .default_value = "False"},
      {.name = "use_gate_in_kernel", .member = &C::raw_decay, .default_value = "False"},
      {.name = "A_log", .member = &C::A_log, .default_value = "None", .gradient = &C::grad_A_log,
       .autocast = kLowerOrFloat32, .batch_rank = kNoBatch},
      {.name = "dt_bias", .member = &C::dt_bias, .default_value = "None",
       .gradient = &C::grad_dt_bias, .autocast = kLowerOrFloat32, .batch_rank = kNoBatch},
      {.name = "lower_bound", .member = &C::lower_bound, .default_value = "None"},
      {.name = "use_beta_sigmoid_in_kernel", .member = &C::raw_beta, .default_value = "False"},
      {.name = "allow_neg_eigval", .member = &C::doubles_beta, .default_value = "False"},
      {.name = "saves", .member = &C::saves, .default_value = "False", .only_in = {Form::kForward}},
    }),
    .results = {
      {.name = "out", .kind = kOutput, .member = &C::y, .gradient = &C::grad_y},
      {.name = "state", .kind = kState, .member = &C::final_kv, .gradient = &C::grad_final_kv},
      {.name = "saved", .kind = kPrivate, .member = &C::saved, .saved = true},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::attention
