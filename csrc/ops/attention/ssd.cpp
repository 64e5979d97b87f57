// Mamba-2's scan as an operator: attention under its rule, in Mamba's names and with tokens first.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "linattn/functional.h"
#include "ops/aliases.h"
#include "ops/attention/call.h"
#include "ops/attention/operator.h"
#include "ops/check.h"
#include "ops/public_call.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops::attention {
namespace {

struct SsdCall final : AttentionCall {
  at::Tensor x, dt, A, B, C, state, D, gate, dt_bias;
  bool dt_softplus = false;
  double dt_min = 0;
  std::optional<double> dt_max;
  at::Tensor y, final_state;
  at::Tensor grad_y, grad_final_state;
  at::Tensor grad_x, grad_dt, grad_A, grad_B, grad_C, grad_state, grad_D, grad_gate, grad_dt_bias;

  void check() override {
    checked.dtype = kernel_dtype("x", x);
    checked.feature_map = FeatureMap::kIdentity;
    normalize = false;
    scale = 1;
    step_size = {dt_softplus, dt_min, dt_max.value_or(StepSize{}.high)};
    check_heads_and_width("x", x, "[batch, T, H, V]", 2);
    const auto sizes = x.sym_sizes();
    check_weights();
    check_groups("B", B);
    check_groups("C", C);
    check_like_x("z", gate);
    check_key_padding_mask(key_padding_mask, sizes[0], sizes[1]);
    const c10::SymInt rows = check_sequences(sizes[0], state);
    checked.out = {sizes[0], sizes[2], sizes[1], sizes[3]};
    checked.kv = {rows, sizes[2], B.sym_size(3), sizes[3]};
    checked.saved = {rows, sizes[2], 0};
    check_state("state", state);
    name_operands();
    plan_checkpoints(*this);
    if (form != Form::kBackward) return;
    check_dtype("saved", saved, saved_dtype(*this));
    check_shape("saved", saved, "[batch, H, bytes]", checked.saved);
    check_like_x("grad_out", grad_y);
    check_state("grad_state", grad_final_state);
  }

  void allocate_results() override {
    if (form == Form::kBackward) {
      grad_x = empty_like_given(x);
      grad_dt = empty_like_given(dt);
      grad_A = empty_like_given(A);
      grad_B = empty_like_given(B);
      grad_C = empty_like_given(C);
      if (state.defined()) grad_state = empty_state();
      grad_D = empty_like_given(D);
      grad_gate = empty_like_given(gate);
      grad_dt_bias = empty_like_given(dt_bias);
    } else {
      y = empty_like_given(x);
      if (returns_state) final_state = empty_state();
      if (form == Form::kForward)
        saved = at::empty_symint(checked.saved, x.options().dtype(saved_dtype(*this)));
    }
    view_as_attention();
  }

 private:
  void check_weights() const {
    const auto sizes = x.sym_sizes();
    const c10::SymIntArrayRef heads = sizes.slice(2, 1);
    LINATTN_REQUIRE(has_shape(dt, sizes.slice(0, 3)) && has_shape(A, heads),
                    "dt and A must have shapes ", sizes.slice(0, 3), " and ", heads, ", got ",
                    dt.sym_sizes(), " and ", A.sym_sizes());
    check_gate_dtype("dt", dt, x);
    check_gate_dtype("A", A, x);
    if (dt_bias.defined()) {
      check_gate_dtype("dt_bias", dt_bias, x);
      check_shape("dt_bias", dt_bias, "[H]", heads);
    }
    if (!D.defined()) return;
    check_gate_dtype("D", D, x);
    check_shape("D", D, D.dim() == 2 ? "[H, V]" : "[H]", D.dim() == 2 ? sizes.slice(2) : heads);
  }

  void check_groups(const char* name, const at::Tensor& tensor) const {
    constexpr const char* kLayout = "[batch, T, groups, K]";
    const auto sizes = x.sym_sizes();
    check_heads_and_width(name, tensor, kLayout, 2);
    check_dtype(name, tensor, x.scalar_type());
    const c10::SymInt groups = tensor.sym_size(2);
    check_shape(name, tensor, kLayout, {sizes[0], sizes[1], groups, B.sym_size(3)});
    LINATTN_REQUIRE(sizes[2] % groups == 0, name, "'s groups must divide x's ", sizes[2],
                    " heads, got ", groups);
  }

  void check_like_x(const char* name, const at::Tensor& tensor) const {
    if (!tensor.defined()) return;
    check_dtype(name, tensor, x.scalar_type());
    check_shape(name, tensor, "[batch, T, H, V]", x.sym_sizes());
  }

  void check_state(const char* name, const at::Tensor& tensor) const {
    if (!tensor.defined()) return;
    const auto& [rows, heads, key_dim, value_dim] = checked.kv;
    check_state_dtype(name, tensor, *this, x);
    check_shape(name, tensor, "[N, H, V, K]", {rows, heads, value_dim, key_dim});
  }

  // [N, H, V, K], in the memory order of attention's state, which is its transpose.
  at::Tensor empty_state() const {
    const auto& [rows, heads, key_dim, value_dim] = checked.kv;
    const c10::SymInt size = key_dim * value_dim;
    return at::empty_strided_symint({rows, heads, value_dim, key_dim},
                                    {heads * size, size, 1, value_dim},
                                    x.options().dtype(state_dtype_for(x)));
  }

  static at::Tensor heads_first(const at::Tensor& t) { return transposed(t, 1, 2); }
  static at::Tensor keys_first(const at::Tensor& t) { return transposed(t, 2, 3); }
  static at::Tensor as_gates(const at::Tensor& t) {
    return t.defined() && t.dim() == 2 ? unsqueezed(unsqueezed(t, 1), 0) : t;
  }

  // Attention's names for the operands, of which plan_checkpoints() reads the widths. They become
  // views later, once their storage has been checked.
  void name_operands() {
    query = C;
    key = B;
    value = x;
    kv = state;
    state_space = {dt, A, dt_bias, D, gate};
  }

  void view_as_attention() {
    for (at::Tensor* tokens : {&query, &key, &value, &state_space.dt, &state_space.gate})
      *tokens = heads_first(*tokens);
    kv = keys_first(state);
    state_space.skip = as_gates(D);
    out = heads_first(y);
    final_kv = keys_first(final_state);
    grad_out = heads_first(grad_y);
    grad_final_kv = keys_first(grad_final_state);
    grad_query = heads_first(grad_C);
    grad_key = heads_first(grad_B);
    grad_value = heads_first(grad_x);
    grad_kv = keys_first(grad_state);
    grad_state_space = {heads_first(grad_dt), grad_A, grad_dt_bias, as_gates(grad_D),
                        heads_first(grad_gate)};
  }
};

SsdCall call_ssd(Form form, const std::array<at::Tensor, 5>& operands, const at::Tensor& state,
                 const SsdOptions& options) {
  SsdCall call;
  std::tie(call.x, call.dt, call.A, call.B, call.C) = std::tuple_cat(operands);
  call.state = state;
  call.D = options.D;
  call.gate = options.z;
  call.dt_bias = options.dt_bias;
  call.dt_softplus = options.dt_softplus;
  std::tie(call.dt_min, call.dt_max) = options.dt_limit;
  call.rate_is_log = options.A_is_log;
  call.key_padding_mask = options.key_padding_mask;
  dispatch_recurrent(ssd_operator()[form], call, options);
  return call;
}

}  // namespace

Operator& ssd_operator() {
  using S = SsdCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"ssd", "ssd_with_state", "ssd_step", "_ssd_forward", "_ssd_backward"},
    .make_call = make_call<S>,
    .arguments = with_serving({
      {.name = "x", .member = &S::x, .gradient = &S::grad_x, .autocast = kLower},
      {.name = "dt", .member = &S::dt, .gradient = &S::grad_dt, .autocast = kLowerOrFloat32},
      {.name = "A", .member = &S::A, .gradient = &S::grad_A, .autocast = kLowerOrFloat32,
       .batch_rank = kNoBatch},
      {.name = "B", .member = &S::B, .gradient = &S::grad_B, .autocast = kLower},
      {.name = "C", .member = &S::C, .gradient = &S::grad_C, .autocast = kLower},
      {.name = "state", .member = &S::state, .is_state = true, .gradient = &S::grad_state},
      {.name = "D", .member = &S::D, .default_value = "None", .gradient = &S::grad_D,
       .autocast = kLowerOrFloat32, .batch_rank = kNoBatch},
      {.name = "z", .member = &S::gate, .default_value = "None", .gradient = &S::grad_gate,
       .autocast = kLower},
      {.name = "dt_bias", .member = &S::dt_bias, .default_value = "None",
       .gradient = &S::grad_dt_bias, .autocast = kLowerOrFloat32, .batch_rank = kNoBatch},
      {.name = "dt_softplus", .member = &S::dt_softplus, .default_value = "False"},
      {.name = "dt_min", .member = &S::dt_min, .default_value = "0.0"},
      {.name = "dt_max", .member = &S::dt_max, .default_value = "None"},
      {.name = "key_padding_mask", .member = &S::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &S::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &S::slots, .default_value = "None", .only_in = {Form::kStep}},
      {.name = "A_is_log", .member = &S::rate_is_log, .default_value = "False"},
      {.name = "saves", .member = &S::saves, .default_value = "False", .only_in = {Form::kForward}},
    }),
    .results = {
      {.name = "out", .kind = kOutput, .member = &S::y, .gradient = &S::grad_y},
      {.name = "state", .kind = kState, .member = &S::final_state,
       .gradient = &S::grad_final_state},
      {.name = "saved", .kind = kPrivate, .member = &S::saved, .saved = true},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::attention

namespace linattn {

using ops::attention::call_ssd;

at::Tensor ssd(const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A, const at::Tensor& B,
               const at::Tensor& C, const SsdOptions& options) {
  return call_ssd(ops::Form::kPlain, {x, dt, A, B, C}, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> ssd_with_state(const at::Tensor& x, const at::Tensor& dt,
                                                  const at::Tensor& A, const at::Tensor& B,
                                                  const at::Tensor& C, const at::Tensor& state,
                                                  const SsdOptions& options) {
  const auto call = call_ssd(ops::Form::kWithState, {x, dt, A, B, C}, state, options);
  return {call.y, call.final_state};
}

at::Tensor ssd_step(const at::Tensor& x, const at::Tensor& dt, const at::Tensor& A,
                    const at::Tensor& B, const at::Tensor& C, const at::Tensor& state,
                    const SsdOptions& options) {
  return call_ssd(ops::Form::kStep, {x, dt, A, B, C}, state, options).y;
}

}  // namespace linattn
