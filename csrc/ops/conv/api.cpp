// The public C++ calls.
#include "linattn/conv.h"
#include "ops/conv/call.h"
#include "ops/conv/operator.h"
#include "ops/public_call.h"
#include "ops/signature.h"

namespace linattn {
namespace {

ops::conv::ConvCall call_as(ops::Form form, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& bias, const at::Tensor& state,
                            const ConvOptions& options) {
  ops::conv::ConvCall call;
  call.x = x;
  call.weight = weight;
  call.bias = bias;
  call.state = state;
  call.activation = options.activation;
  call.key_padding_mask = options.key_padding_mask;
  ops::dispatch_recurrent(ops::conv::get_operator()[form], call, options);
  return call;
}

}  // namespace

at::Tensor causal_conv1d(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                         const ConvOptions& options) {
  return call_as(ops::Form::kPlain, x, weight, bias, {}, options).out;
}

std::tuple<at::Tensor, at::Tensor> causal_conv1d_with_state(const at::Tensor& x,
                                                            const at::Tensor& weight,
                                                            const at::Tensor& bias,
                                                            const at::Tensor& state,
                                                            const ConvOptions& options) {
  const auto call = call_as(ops::Form::kWithState, x, weight, bias, state, options);
  return {call.out, call.final_state};
}

at::Tensor causal_conv1d_step(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                              const at::Tensor& state, const ConvOptions& options) {
  return call_as(ops::Form::kStep, x, weight, bias, state, options).out;
}

}  // namespace linattn
