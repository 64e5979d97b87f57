// RWKV-6 as an operator: gated attention with a decay per channel and a bonus, in the model's
// names.
#include "linattn/models.h"
#include "ops/attention/gated.h"
#include "ops/attention/operator.h"
#include "ops/check.h"
#include "ops/public_call.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops::attention {
namespace {

// r is GatedCall's q, and w its g.
struct Rwkv6Call final : GatedCall {
  at::Tensor u;

  Rwkv6Call() {
    q_name = "r";
    g_name = "w";
  }

  void check() override {
    check_rank("w", g, "[B, T, H, K]", 4);
    GatedCall::check();
    const auto fits = [&](const at::Tensor& x) {
      return x.sym_size(2) == checked.out[1] || x.sym_size(2) == 1;
    };
    LINATTN_REQUIRE(fits(q) && fits(k) && fits(v),
                    "r, k and v must have the same number of heads, or one, got ", q.sym_size(2),
                    ", ", k.sym_size(2), " and ", v.sym_size(2));
    check_gate_dtype("u", u, q);
    check_shape("u", u, "[H, K]", q.sym_sizes().slice(2));
  }

  void allocate_results() override {
    GatedCall::allocate_results();
    bonus = u.view_symint({1, u.sym_size(0), 1, u.sym_size(1)});
    if (form == Form::kBackward) grad_bonus = empty_like_given(u);
  }
};

Rwkv6Call call_rwkv6(Form form, const std::array<at::Tensor, 5>& operands, const at::Tensor& state,
                     const Rwkv6Options& options) {
  Rwkv6Call call;
  std::tie(call.q, call.k, call.v, call.g, call.u) = std::tuple_cat(operands);
  call.take(state, options);
  dispatch_recurrent(rwkv6_operator()[form], call, options);
  return call;
}

}  // namespace

Operator& rwkv6_operator() {
  using C = Rwkv6Call;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"rwkv6", "rwkv6_with_state", "rwkv6_step", "_rwkv6_forward", "_rwkv6_backward"},
    .make_call = make_call<C>,
    .arguments = with_serving({
      {.name = "r", .member = &C::q, .gradient = &C::grad_q, .autocast = kLower},
      {.name = "k", .member = &C::k, .gradient = &C::grad_k, .autocast = kLower},
      {.name = "v", .member = &C::v, .gradient = &C::grad_v, .autocast = kLower},
      {.name = "w", .member = &C::g, .gradient = &C::grad_g,
       .wanted = {"wants_decay_grad", &C::wants_decay_grad}, .autocast = kLowerOrFloat32},
      {.name = "u", .member = &C::u, .gradient = &C::grad_bonus, .autocast = kLowerOrFloat32,
       .batch_rank = kNoBatch},
      {.name = "state", .member = &C::kv, .is_state = true, .gradient = &C::grad_kv},
      {.name = "scale", .member = &C::scale, .default_value = "1.0"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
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

namespace linattn {

using ops::attention::call_rwkv6;

at::Tensor rwkv6(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v, const at::Tensor& w,
                 const at::Tensor& u, const Rwkv6Options& options) {
  return call_rwkv6(ops::Form::kPlain, {r, k, v, w, u}, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> rwkv6_with_state(const at::Tensor& r, const at::Tensor& k,
                                                    const at::Tensor& v, const at::Tensor& w,
                                                    const at::Tensor& u, const at::Tensor& state,
                                                    const Rwkv6Options& options) {
  const auto call = call_rwkv6(ops::Form::kWithState, {r, k, v, w, u}, state, options);
  return {call.y, call.final_kv};
}

at::Tensor rwkv6_step(const at::Tensor& r, const at::Tensor& k, const at::Tensor& v,
                      const at::Tensor& w, const at::Tensor& u, const at::Tensor& state,
                      const Rwkv6Options& options) {
  return call_rwkv6(ops::Form::kStep, {r, k, v, w, u}, state, options).y;
}

}  // namespace linattn
