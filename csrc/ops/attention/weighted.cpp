// The operator behind Mamba-3 and the mLSTM: gated attention with a decay per token and a weight
// for each write. attention/state_space.h has its equations.
#include "linattn/weighted.h"
#include "ops/aliases.h"
#include "ops/attention/gated.h"
#include "ops/attention/operator.h"
#include "ops/check.h"
#include "ops/public_call.h"
#include "ops/signature.h"

namespace linattn::ops::attention {
namespace {

struct WeightedCall final : GatedCall {
  at::Tensor weight, own_weight, divisor;
  at::Tensor grad_weight, grad_own_weight, grad_divisor;

  void check() override {
    check_rank("g", g, "[B, T, H]", 3);
    state_space.dt = weight;  // for plan_checkpoints()
    GatedCall::check();
    check_weight("weight", weight);
    check_weight("own_weight", own_weight);
    check_own_rank();
    check_divisor();
  }

  void allocate_results() override {
    GatedCall::allocate_results();
    state_space = {.dt = transposed(weight, 1, 2),
                   .own = transposed(own_weight, 1, 2),
                   .divisor = transposed(divisor, 1, 2)};
    if (form != Form::kBackward) return;
    grad_weight = empty_gate_grad(weight, false);
    grad_own_weight = empty_gate_grad(own_weight, false);
    grad_divisor = empty_gate_grad(divisor, false);
    grad_state_space = {.dt = transposed(grad_weight, 1, 2),
                        .own = transposed(grad_own_weight, 1, 2),
                        .divisor = transposed(grad_divisor, 1, 2)};
  }

 private:
  void check_weight(const char* name, const at::Tensor& tensor) const {
    if (!tensor.defined()) return;
    check_gate_dtype(name, tensor, q);
    check_shape(name, tensor, "[B, T, H]", g.sym_sizes());
  }

  void check_divisor() const {
    if (!divisor.defined()) return;
    LINATTN_REQUIRE(!own_weight.defined(), "give own_weight or divisor, but not both");
    check_gate_dtype("divisor", divisor, q);
    const auto& [batch, heads, length, width] = checked.out;
    check_shape("divisor", divisor, "[B, T, heads]", {batch, length, heads});
  }

  void check_own_rank() const {
    if (rank == 1) return;
    LINATTN_REQUIRE(rank > 0 && linattn::attention::kMaxRank % rank == 0,
                    "rank must be 1, 2, 4, 8 or 16, got ", rank);
    LINATTN_REQUIRE(own_weight.defined(), "a rank of ", rank, " needs own_weight, got None");
    LINATTN_REQUIRE(g.sym_size(1) % rank == 0, "rank must divide the length, ", g.sym_size(1),
                    ", got ", rank);
  }
};

WeightedCall call_weighted(Form form, const std::array<at::Tensor, 5>& operands,
                           const at::Tensor& state, const WeightedOptions& options) {
  WeightedCall call;
  std::tie(call.q, call.k, call.v, call.g, call.weight) = std::tuple_cat(operands);
  call.take(state, options);
  call.divisor = options.divisor;
  call.own_weight = options.own_weight;
  call.rank = options.rank;
  LINATTN_REQUIRE(form != Form::kStep || call.rank == 1, "a step takes no rank, got ", call.rank);
  dispatch_recurrent(weighted_operator()[form], call, options);
  return call;
}

}  // namespace

Operator& weighted_operator() {
  using C = WeightedCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"weighted_attention", "weighted_attention_with_state", "weighted_attention_step",
              "_weighted_attention_forward", "_weighted_attention_backward"},
    .make_call = make_call<C>,
    .arguments = with_serving({
      {.name = "q", .member = &C::q, .gradient = &C::grad_q, .autocast = kLower},
      {.name = "k", .member = &C::k, .gradient = &C::grad_k, .autocast = kLower},
      {.name = "v", .member = &C::v, .gradient = &C::grad_v, .autocast = kLower},
      {.name = "g", .member = &C::g, .gradient = &C::grad_g,
       .wanted = {"wants_decay_grad", &C::wants_decay_grad}, .autocast = kLowerOrFloat32},
      {.name = "weight", .member = &C::weight, .gradient = &C::grad_weight,
       .autocast = kLowerOrFloat32},
      {.name = "state", .member = &C::kv, .is_state = true, .gradient = &C::grad_kv},
      {.name = "scale", .member = &C::scale, .default_value = "None"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
      {.name = "divisor", .member = &C::divisor, .default_value = "None",
       .gradient = &C::grad_divisor, .autocast = kLowerOrFloat32},
      {.name = "own_weight", .member = &C::own_weight, .default_value = "None",
       .only_in = {Form::kPlain, Form::kWithState}, .gradient = &C::grad_own_weight,
       .autocast = kLowerOrFloat32},
      {.name = "rank", .member = &C::rank, .default_value = "1",
       .only_in = {Form::kPlain, Form::kWithState}},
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

using ops::attention::call_weighted;

at::Tensor weighted_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                              const at::Tensor& g, const at::Tensor& weight,
                              const WeightedOptions& options) {
  return call_weighted(ops::Form::kPlain, {q, k, v, g, weight}, {}, options).y;
}

std::tuple<at::Tensor, at::Tensor> weighted_attention_with_state(
    const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& g,
    const at::Tensor& weight, const at::Tensor& state, const WeightedOptions& options) {
  const auto call = call_weighted(ops::Form::kWithState, {q, k, v, g, weight}, state, options);
  return {call.y, call.final_kv};
}

at::Tensor weighted_attention_step(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                   const at::Tensor& g, const at::Tensor& weight,
                                   const at::Tensor& state, const WeightedOptions& options) {
  return call_weighted(ops::Form::kStep, {q, k, v, g, weight}, state, options).y;
}

}  // namespace linattn
