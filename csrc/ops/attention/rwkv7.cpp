// RWKV-7 as an operator: attention under its rule, in the model's names and with tokens first.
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

struct Rwkv7Call final : AttentionCall {
  at::Tensor r, k, v, w, a, b;
  at::Tensor y;
  at::Tensor grad_y, grad_r, grad_k, grad_v, grad_w, grad_a, grad_b;

  void check() override {
    checked.dtype = kernel_dtype("r", r);
    checked.feature_map = FeatureMap::kIdentity;
    normalize = false;
    check_scale(scale);
    check_heads_and_width("r", r, "[B, T, H, K]", 2);
    check_heads_and_width("v", v, "[B, T, H, V]", 2);
    const auto sizes = r.sym_sizes();
    check_like_r("v", v, "[B, T, H, V]", {sizes[0], sizes[1], sizes[2], v.sym_size(3)});
    check_like_r("k", k, "[B, T, H, K]", sizes);
    check_like_r("a", a, "[B, T, H, K]", sizes);
    check_like_r("b", b, "[B, T, H, K]", sizes);
    check_gate_dtype("w", w, r);
    check_shape("w", w, "[B, T, H, K]", sizes);
    check_key_padding_mask(key_padding_mask, sizes[0], sizes[1]);
    const c10::SymInt rows = check_sequences(sizes[0], kv);
    checked.out = {sizes[0], sizes[2], sizes[1], v.sym_size(3)};
    checked.kv = {rows, sizes[2], sizes[3], v.sym_size(3)};
    check_kv("state", kv, *this, r);
    if (form != Form::kBackward) return;
    check_like_r("grad_out", grad_y, "[B, T, H, V]", v.sym_sizes());
    check_kv("grad_state", grad_final_kv, *this, r);
  }

  void allocate_results() override {
    if (form == Form::kBackward) {
      grad_r = empty_like_given(r);
      grad_k = empty_like_given(k);
      grad_v = empty_like_given(v);
      if (wants_decay_grad) grad_w = empty_like_given(w);
      grad_a = empty_like_given(a);
      grad_b = empty_like_given(b);
      grad_kv = empty_like_given(kv);
    } else {
      y = empty_like_given(v);
      if (returns_state) final_kv = empty_in_state_dtype(r, checked.kv);
    }
    view_heads_first();
  }

 private:
  void check_like_r(const char* name, const at::Tensor& x, const char* layout,
                    c10::SymIntArrayRef sizes) const {
    check_dtype(name, x, r.scalar_type());
    check_shape(name, x, layout, sizes);
  }

  void view_heads_first() {
    const auto view = [](const at::Tensor& x) { return transposed(x, 1, 2); };
    query = view(r);
    key = view(k);
    value = view(v);
    log_decay = view(w);
    low_rank_a = view(a);
    low_rank_b = view(b);
    out = view(y);
    grad_out = view(grad_y);
    grad_query = view(grad_r);
    grad_key = view(grad_k);
    grad_value = view(grad_v);
    grad_log_decay = view(grad_w);
    grad_low_rank_a = view(grad_a);
    grad_low_rank_b = view(grad_b);
  }
};

Rwkv7Call call_rwkv7(Form form, const std::array<at::Tensor, 6>& tokens, const at::Tensor& state,
                     const Rwkv7Options& options) {
  Rwkv7Call call;
  std::tie(call.r, call.k, call.v, call.w, call.a, call.b) = std::tuple_cat(tokens);
  call.take(state, options);
  dispatch_recurrent(rwkv7_operator()[form], call, options);
  return call;
}

}  // namespace

Operator& rwkv7_operator() {
  using C = Rwkv7Call;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"rwkv7", "rwkv7_with_state", "rwkv7_step", "_rwkv7_forward", "_rwkv7_backward"},
    .make_call = make_call<C>,
    .arguments = with_serving({
      {.name = "r", .member = &C::r, .gradient = &C::grad_r, .autocast = kLower},
      {.name = "k", .member = &C::k, .gradient = &C::grad_k, .autocast = kLower},
      {.name = "v", .member = &C::v, .gradient = &C::grad_v, .autocast = kLower},
      {.name = "w", .member = &C::w, .gradient = &C::grad_w,
       .wanted = {"wants_decay_grad", &C::wants_decay_grad}, .autocast = kLowerOrFloat32},
      {.name = "a", .member = &C::a, .gradient = &C::grad_a, .autocast = kLower},
      {.name = "b", .member = &C::b, .gradient = &C::grad_b, .autocast = kLower},
      {.name = "state", .member = &C::kv, .is_state = true, .gradient = &C::grad_kv},
      {.name = "scale", .member = &C::scale, .default_value = "1.0"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
    }),
    .results = {
      {.name = "out", .kind = kOutput, .member = &C::y, .gradient = &C::grad_y},
      {.name = "state", .kind = kState, .member = &C::final_kv, .gradient = &C::grad_final_kv},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::attention

namespace linattn {

using ops::attention::call_rwkv7;

at::Tensor rwkv7(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v, const at::Tensor& w,
                 const at::Tensor& a, const at::Tensor& b, const Rwkv7Options& options) {
  return call_rwkv7(ops::Form::kPlain, {r, k, v, w, a, b}, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> rwkv7_with_state(const at::Tensor& r, const at::Tensor& k,
                                                    const at::Tensor& v, const at::Tensor& w,
                                                    const at::Tensor& a, const at::Tensor& b,
                                                    const at::Tensor& state,
                                                    const Rwkv7Options& options) {
  const auto call = call_rwkv7(ops::Form::kWithState, {r, k, v, w, a, b}, state, options);
  return {call.y, call.final_kv};
}

at::Tensor rwkv7_step(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v,
                      const at::Tensor& w, const at::Tensor& a, const at::Tensor& b,
                      const at::Tensor& state, const Rwkv7Options& options) {
  return call_rwkv7(ops::Form::kStep, {r, k, v, w, a, b}, state, options).y;
}

}  // namespace linattn
