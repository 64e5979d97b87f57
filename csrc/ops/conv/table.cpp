#include "ops/conv/call.h"
#include "ops/conv/operator.h"
#include "ops/signature.h"

namespace linattn::ops::conv {

Operator& get_operator() {
  using C = ConvCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"causal_conv1d", "causal_conv1d_with_state", "causal_conv1d_step",
              "_causal_conv1d_forward", "_causal_conv1d_backward"},
    .make_call = make_call<C>,
    .arguments = with_serving({
      {.name = "x", .member = &C::x, .gradient = &C::grad_x, .autocast = kLower},
      {.name = "weight", .member = &C::weight, .gradient = &C::grad_weight,
       .autocast = kLowerOrFloat32, .batch_rank = kNoBatch},
      {.name = "bias", .member = &C::bias, .default_value = "None", .gradient = &C::grad_bias,
       .autocast = kLowerOrFloat32, .batch_rank = kNoBatch},
      {.name = "state", .member = &C::state, .is_state = true, .gradient = &C::grad_state,
       .autocast = kLowerOrFloat32},
      {.name = "activation", .member = &C::activation, .default_value = "None"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
      {.name = "keeps_oldest", .member = &C::keeps_oldest, .default_value = "False",
       .only_in = {Form::kStep}},
    }),
    .results = {
      {.name = "out", .kind = kOutput, .member = &C::out, .gradient = &C::grad_out},
      {.name = "state", .kind = kState, .member = &C::final_state,
       .gradient = &C::grad_final_state},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::conv
