#include "ops/attention/call.h"
#include "ops/attention/operator.h"
#include "ops/signature.h"

namespace linattn::ops::attention {

Operator& get_operator() {
  using C = AttentionCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"linear_attention", "linear_attention_with_state", "decode_step",
              "_forward", "_backward"},
    .make_call = make_call<C>,
    .token_dim = 2,
    .arguments = with_serving({
      {.name = "query", .member = &C::query, .gradient = &C::grad_query, .autocast = kLower},
      {.name = "key", .member = &C::key, .gradient = &C::grad_key, .autocast = kLower},
      {.name = "value", .member = &C::value, .gradient = &C::grad_value, .autocast = kLower},
      {.name = "kv", .member = &C::kv, .is_state = true, .gradient = &C::grad_kv},
      {.name = "z", .member = &C::z, .is_state = true, .gradient = &C::grad_z},
      {.name = "is_causal", .member = &C::is_causal, .default_value = "False",
       .only_in = {Form::kPlain}},
      {.name = "feature_map", .member = &C::feature_map, .default_value = "'elu'"},
      {.name = "normalize", .member = &C::normalize, .default_value = "True"},
      {.name = "eps", .member = &C::eps, .default_value = "1e-06"},
      {.name = "scale", .member = &C::scale, .default_value = "None"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "log_decay", .member = &C::log_decay, .default_value = "None",
       .gradient = &C::grad_log_decay, .wanted = {"wants_decay_grad", &C::wants_decay_grad},
       .autocast = kLowerOrFloat32, .batch_rank = 3},
      {.name = "beta", .member = &C::beta, .default_value = "None", .gradient = &C::grad_beta,
       .autocast = kLowerOrFloat32},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
      {.name = "saves", .member = &C::saves, .default_value = "False", .only_in = {Form::kForward}},
    }),
    .results = {
      {.name = "out", .kind = kOutput, .member = &C::out, .gradient = &C::grad_out},
      {.name = "kv", .kind = kState, .member = &C::final_kv, .gradient = &C::grad_final_kv},
      {.name = "z", .kind = kState, .member = &C::final_z, .gradient = &C::grad_final_z},
      {.name = "centre", .kind = kPrivate, .member = &C::saved, .saved = true},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::attention
