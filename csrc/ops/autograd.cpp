#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/registration.h"
#include "ops/results.h"

namespace linattn::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Results dispatch_below_autograd(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return dispatch(call);
}

// The first argument on the stack that autograd would have to follow, or null.
const char* first_requiring_grad(const c10::OperatorHandle& handle,
                                 const torch::jit::Stack& stack) {
  const auto& arguments = handle.schema().arguments();
  auto next = stack.end() - std::ssize(arguments);
  const char* found = nullptr;
  for (const c10::Argument& argument : arguments) {
    const c10::IValue& value = *next++;
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(),
                                "linattn: forward-mode differentiation is not supported, but ",
                                argument.name(), " has a tangent");
    if (found == nullptr && tensor.requires_grad() && at::GradMode::is_enabled())
      found = argument.name().c_str();
  }
  return found;
}

// Without gradients a call goes on as it is. So the public operator stays in the graph, and
// exported models bind to it alone.
void pass_on(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  handle.callBoxed(stack);
}

template <Results (*kRun)(Call)>
void if_requiring_grad(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  (first_requiring_grad(handle, *stack) == nullptr ? pass_on : boxed<kRun>)(handle, stack);
}

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// Saves the inputs and the centre; the backward pass rebuilds all else.
struct LinearAttention : torch::autograd::Function<LinearAttention> {
  // The tensors repeat those in `call`, for autograd to see.
  static variable_list forward(AutogradContext* context, const at::Tensor& /*query*/,
                               const at::Tensor& /*key*/, const at::Tensor& /*value*/,
                               const std::optional<at::Tensor>& /*kv*/,
                               const std::optional<at::Tensor>& /*z*/,
                               const std::optional<at::Tensor>& log_decay,
                               const std::optional<at::Tensor>& /*beta*/, Call call) {
    call.op = Op::kForward;
    const Results results = dispatch_below_autograd(call);
    call.centre = results[kCentre];
    call.wants_decay_grad = log_decay.has_value() && log_decay->requires_grad();
    variable_list saved;
    for_each_argument(call, [&]<class Field>(const char* name, const Field& field) {
      if constexpr (std::is_same_v<Field, at::Tensor>) {
        saved.push_back(field);
      } else {
        context->saved_data[name] = field;
      }
    });
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    context->mark_non_differentiable({results[kCentre]});
    return {results.begin(), results.end()};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Call call;
    const variable_list saved = context->get_saved_variables();
    auto next = saved.begin();
    for_each_argument(call, [&]<class Field>(const char* name, Field& field) {
      if constexpr (std::is_same_v<Field, at::Tensor>) {
        field = *next++;
      } else {
        field = context->saved_data[name].to<Field>();
      }
    });
    call.grad_out = grads[kOut].defined()
                        ? grads[kOut]
                        : at::zeros({}, call.query.options()).expand_symint(check(call).out);
    if (call.returns_state) call.grad_state = {grads[kKv], grads[kZ]};
    call.op = Op::kBackward;
    Results results = dispatch(call);
    if (!call.state.kv.defined()) results[kKvGrad] = results[kZGrad] = at::Tensor();
    if (!call.wants_decay_grad) results[kDecayGrad] = at::Tensor();
    if (!call.options.beta.defined()) results[kBetaGrad] = at::Tensor();
    results.emplace_back();  // for `call`
    return {results.begin(), results.end()};
  }
};

Results differentiate(Call call) {
  if (!call.query.defined() || !call.key.defined() || !call.value.defined()) check(call);
  variable_list results = LinearAttention::apply(
      call.query, call.key, call.value, if_defined(call.state.kv), if_defined(call.state.z),
      if_defined(call.options.log_decay), if_defined(call.options.beta), call);
  if (call.op != Op::kForward) results.resize(call.returns_state ? kZ + 1 : kOut + 1);
  return {results.begin(), results.end()};
}

void refuse_gradients(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const char* name = first_requiring_grad(handle, *stack);
  TORCH_CHECK(name == nullptr, "linattn: decode_step is not differentiable, but ", name,
              " requires a gradient; call it under torch.no_grad(), or use "
              "linear_attention_with_state");
  pass_on(handle, stack);
}

// Lets create_graph=True through, and raises only if a second derivative is then asked for.
struct OnceDifferentiable : torch::autograd::Function<OnceDifferentiable> {
  static variable_list forward(AutogradContext* /*context*/, at::TensorList /*inputs*/,
                               const Call& call) {
    const Results results = dispatch_below_autograd(call);
    return {results.begin(), results.end()};
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& /*grads*/) {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "linattn: second derivatives are not supported; linattn.reference "
                                "has them, for short sequences");
  }
};

Results differentiate_once(Call call) {
  variable_list inputs;
  for_each_tensor(call, [&](const char* /*name*/, const at::Tensor& tensor) {
    if (tensor.defined()) inputs.push_back(tensor);
  });
  const variable_list results = OnceDifferentiable::apply(at::TensorList(inputs), call);
  return {results.begin(), results.end()};
}

}  // namespace

TORCH_LIBRARY_IMPL(linattn, Autograd, m) {
  implement_boxed<if_requiring_grad<differentiate>>(m,
                                                    {Op::kAttention, Op::kWithState, Op::kForward});
  implement_boxed<refuse_gradients>(m, {Op::kDecodeStep});
  implement_boxed<if_requiring_grad<differentiate_once>>(m, {Op::kBackward});
}

}  // namespace linattn::ops
