#include "ops/signature.h"
#include "ops/window/call.h"
#include "ops/window/operator.h"

namespace linattn::ops::window {

Operator& get_operator() {
  using C = WindowCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"windowed_attention", "windowed_attention_with_state", "windowed_decode_step",
              "_windowed_forward", "_windowed_backward"},
    .make_call = make_call<C>,
    .token_dim = 2,
    .arguments = with_serving({
      {.name = "query", .member = &C::query, .gradient = &C::grad_query, .autocast = kLower},
      {.name = "key", .member = &C::key, .gradient = &C::grad_key, .autocast = kLower},
      {.name = "value", .member = &C::value, .gradient = &C::grad_value, .autocast = kLower},
      {.name = "kv", .member = &C::kv, .is_state = true, .gradient = &C::grad_kv},
      {.name = "z", .member = &C::z, .is_state = true, .gradient = &C::grad_z},
      {.name = "state_key", .member = &C::state_key, .is_state = true,
       .gradient = &C::grad_state_key},
      {.name = "state_value", .member = &C::state_value, .is_state = true,
       .gradient = &C::grad_state_value},
      {.name = "length", .member = &C::length, .is_state = true},
      {.name = "window", .member = &C::window},
      {.name = "sinks", .member = &C::sinks, .default_value = "0"},
      {.name = "feature_map", .member = &C::feature_map, .default_value = "'elu'"},
      {.name = "softmax_scale", .member = &C::softmax_scale, .default_value = "None"},
      {.name = "linear_log_weight", .member = &C::linear_log_weight, .default_value = "0.0"},
      {.name = "eps", .member = &C::eps, .default_value = "1e-06"},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
      {.name = "head_log_weights", .member = &C::head_log_weights, .default_value = "None",
       .gradient = &C::grad_head_log_weights, .batch_rank = kNoBatch},
      {.name = "query_features", .member = &C::query_features, .default_value = "None",
       .gradient = &C::grad_query_features, .autocast = kLower},
      {.name = "key_features", .member = &C::key_features, .default_value = "None",
       .gradient = &C::grad_key_features, .autocast = kLower},
      {.name = "ring", .member = &C::ring, .default_value = "False", .only_in = {Form::kStep}},
      {.name = "state_key_features", .member = &C::state_key_features, .default_value = "None",
       .only_in = {Form::kWithState, Form::kStep}, .gradient = &C::grad_state_key_features,
       .autocast = kLower},
    }),
    .results = {
      {.name = "out", .kind = kOutput, .member = &C::out, .gradient = &C::grad_out},
      {.name = "kv", .kind = kState, .member = &C::final_kv, .gradient = &C::grad_final_kv},
      {.name = "z", .kind = kState, .member = &C::final_z, .gradient = &C::grad_final_z},
      {.name = "state_key", .kind = kState, .member = &C::final_key,
       .gradient = &C::grad_final_key},
      {.name = "state_value", .kind = kState, .member = &C::final_value,
       .gradient = &C::grad_final_value},
      {.name = "length", .kind = kState, .member = &C::final_length},
      // `out` itself is not saved, so that the caller may change it in place.
      {.name = "near", .kind = kPrivate, .member = &C::near, .saved = true},
      {.name = "far", .kind = kPrivate, .member = &C::far, .saved = true},
      {.name = "mixes", .kind = kPrivate, .member = &C::mixes, .saved = true},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::window
