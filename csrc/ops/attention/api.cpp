// The public C++ calls.
#include "linattn/functional.h"
#include "ops/attention/call.h"
#include "ops/attention/operator.h"
#include "ops/public_call.h"
#include "ops/signature.h"

namespace linattn {
namespace {

ops::attention::AttentionCall call_as(ops::Form form, const at::Tensor& query,
                                      const at::Tensor& key, const at::Tensor& value,
                                      const State& state, const Options& options) {
  ops::attention::AttentionCall call;
  call.query = query;
  call.key = key;
  call.value = value;
  call.kv = state.kv;
  call.z = state.z;
  call.is_causal = options.is_causal;
  call.feature_map = options.feature_map;
  call.normalize = options.normalize;
  call.eps = options.eps;
  call.scale = options.scale;
  call.key_padding_mask = options.key_padding_mask;
  call.log_decay = options.log_decay;
  call.beta = options.beta;
  ops::dispatch_recurrent(ops::attention::get_operator()[form], call, options);
  return call;
}

}  // namespace

at::Tensor linear_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const Options& options) {
  return call_as(ops::Form::kPlain, query, key, value, {}, options).out;
}

std::tuple<at::Tensor, State> linear_attention_with_state(const at::Tensor& query,
                                                          const at::Tensor& key,
                                                          const at::Tensor& value,
                                                          const std::optional<State>& state,
                                                          const Options& options) {
  const auto call =
      call_as(ops::Form::kWithState, query, key, value, state.value_or(State{}), options);
  return {call.out, {call.final_kv, call.final_z}};
}

at::Tensor decode_step(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                       State& state, const Options& options) {
  return call_as(ops::Form::kStep, query, key, value, state, options).out;
}

}  // namespace linattn
