// The arguments of any of our operators in one struct. Every layer is a boxed kernel that takes a
// Call off the stack, so only the schemas spell out argument lists.
#pragma once

#include <ATen/core/stack.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

#include "linattn/functional.h"

namespace c10 {
class OperatorHandle;
}

namespace linattn::ops {

enum class Op : std::uint8_t { kAttention, kWithState, kDecodeStep, kForward, kBackward };

// Tensors that the operator does not take, or was not given, are undefined.
struct Call {
  Op op = Op::kAttention;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  State state;
  Options options;
  bool returns_state = false;

  at::Tensor grad_out = {};
  State grad_state = {};
  at::Tensor centre = {};
  bool wants_decay_grad = false;
};

using Results = c10::SmallVector<at::Tensor, 8>;

// Calls visit(name, field) for each argument, under its name in the schemas.
template <class CallOrConst, class Visit>
void for_each_argument(CallOrConst& call, Visit visit) {
  visit("grad_out", call.grad_out);
  visit("grad_kv", call.grad_state.kv);
  visit("grad_z", call.grad_state.z);
  visit("centre", call.centre);
  visit("wants_decay_grad", call.wants_decay_grad);
  visit("query", call.query);
  visit("key", call.key);
  visit("value", call.value);
  visit("returns_state", call.returns_state);
  visit("kv", call.state.kv);
  visit("z", call.state.z);
  visit("is_causal", call.options.is_causal);
  visit("feature_map", call.options.feature_map);
  visit("normalize", call.options.normalize);
  visit("eps", call.options.eps);
  visit("scale", call.options.scale);
  visit("key_padding_mask", call.options.key_padding_mask);
  visit("cu_seqlens", call.options.cu_seqlens);
  visit("log_decay", call.options.log_decay);
  visit("beta", call.options.beta);
}

// The same for the tensors alone, defined or not.
template <class CallOrConst, class Visit>
void for_each_tensor(CallOrConst& call, Visit visit) {
  for_each_argument(call, [&]<class Field>(const char* name, Field& field) {
    if constexpr (std::is_same_v<std::remove_const_t<Field>, at::Tensor>) visit(name, field);
  });
}

const char* name_of(Op op);

Call pop_call(const c10::OperatorHandle& handle, torch::jit::Stack& stack);
void push_results(Results results, torch::jit::Stack& stack);

// Runs `call.op` through torch's dispatcher.
Results dispatch(const Call& call);

// A boxed kernel for any of the operators, from a function of its Call.
template <Results (*kRun)(Call)>
void boxed(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  push_results(kRun(pop_call(handle, *stack)), *stack);
}

}  // namespace linattn::ops
