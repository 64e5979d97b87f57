#include "ops/autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "ops/dispatch.h"
#include "ops/run.h"

namespace linattn::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The keys of a node's saved_data beside those of the arguments.
constexpr const char* kOperatorKey = "_op";
constexpr const char* kReturnsStateKey = "_returns_state";

std::vector<const Operator*>& remembered_operators() {
  static std::vector<const Operator*> operators;
  return operators;
}

const Operator& remembered_operator(const std::string& name) {
  return **std::ranges::find_if(remembered_operators(), [&](const Operator* op) {
    return name == (*op)[Form::kBackward].name;
  });
}

void dispatch_below_autograd(const Signature& signature, Call& call) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  dispatch(signature, call);
}

// Calls visit(argument, tensor) for each differentiable tensor that the call was given.
template <class Visit>
void for_each_input(const Table& table, Call& call, Visit visit) {
  for (const Argument& argument : table.arguments) {
    if (!argument.gradient) continue;
    const at::Tensor& tensor = std::get<TensorMember>(argument.member)(call);
    if (tensor.defined()) visit(argument, tensor);
  }
}

// Calls visit(result) for each differentiable result that the call has.
template <class Visit>
void for_each_output(const Table& table, const Call& call, Visit visit) {
  for (const Result& result : table.results) {
    if (result.gradient && (result.kind != Result::Kind::kState || call.returns_state))
      visit(result);
  }
}

// Saves all that kBackward takes. The gradients among it are still undefined.
void save(AutogradContext& context, const Signature& backward, const Call& call) {
  variable_list tensors;
  tensors.reserve(backward.parameters.size());
  context.saved_data.reserve(backward.parameters.size());
  for (const Parameter& parameter : backward.parameters) {
    if (const auto* member = std::get_if<TensorMember>(&parameter.member)) {
      tensors.push_back((*member)(call));
    } else {
      context.saved_data[parameter.name] = get_value(parameter.member, call);
    }
  }
  context.saved_data[kOperatorKey] = backward.name;
  context.saved_data[kReturnsStateKey] = call.returns_state;
  context.save_for_backward(std::move(tensors));
}

std::unique_ptr<Call> restore(AutogradContext& context) {
  const Operator& op = remembered_operator(context.saved_data[kOperatorKey].toStringRef());
  std::unique_ptr<Call> call = op.table.make_call();
  bind(*call, op[Form::kBackward]);
  call->returns_state = context.saved_data[kReturnsStateKey].toBool();
  variable_list tensors = context.get_saved_variables();
  auto next = tensors.begin();
  for (const Parameter& parameter : call->signature->parameters) {
    if (const auto* member = std::get_if<TensorMember>(&parameter.member)) {
      (*member)(*call) = std::move(*next++);
    } else {
      set_value(parameter.member, *call, c10::IValue(context.saved_data[parameter.name]));
    }
  }
  return call;
}

// The gradient of an output that the loss does not use, as one expanded zero.
at::Tensor zero_gradient(const Result& output, const Call& call) {
  const Operator& op = *call.signature->op;
  const std::unique_ptr<Call> forward = op.table.make_call();
  bind(*forward, op[Form::kForward]);
  for (const Parameter& parameter : forward->signature->parameters)
    set_value(parameter.member, *forward, get_value(parameter.member, call));
  run_on_shapes(*forward);
  const at::Tensor& like = output.member(*forward);
  return at::zeros({}, like.options()).expand_symint(like.sym_sizes());
}

// Runs the private pair. Private results leave through `call`, unseen by autograd, because compiled
// autograd refuses a function that marks a result as not differentiable.
struct Differentiable : torch::autograd::Function<Differentiable> {
  static constexpr bool is_traceable = true;

  // The inputs repeat tensors of `call`, for autograd to see.
  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/, Call* call) {
    const Operator& op = *call->signature->op;
    dispatch_below_autograd(op[Form::kForward], *call);
    for_each_input(op.table, *call, [&](const Argument& argument, const at::Tensor& tensor) {
      if (argument.wanted.member) argument.wanted.member(*call) = tensor.requires_grad();
    });
    save(*context, op[Form::kBackward], *call);
    context->set_materialize_grads(false);
    variable_list outputs;
    for_each_output(op.table, *call,
                    [&](const Result& result) { outputs.push_back(result.member(*call)); });
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const std::unique_ptr<Call> call = restore(*context);
    const Table& table = call->signature->op->table;
    auto next = grads.begin();
    for_each_output(table, *call, [&](const Result& result) {
      const at::Tensor& grad = *next++;
      const bool usable = grad.defined() || result.kind == Result::Kind::kState;
      result.gradient(*call) = usable ? grad : zero_gradient(result, *call);
    });
    dispatch(*call->signature, *call);
    variable_list gradients;
    for_each_input(table, *call, [&](const Argument& argument, const at::Tensor& /*tensor*/) {
      const bool wanted = !argument.wanted.member || argument.wanted.member(*call);
      gradients.push_back(wanted ? std::move(argument.gradient(*call)) : at::Tensor());
    });
    gradients.emplace_back();  // for `call`
    return gradients;
  }
};

// The kernel refuses an undefined tensor later.
bool saves_on_device_of(const at::Tensor& x) {
  if (!x.defined()) return false;
  static const std::optional<c10::OperatorHandle> kDevices =
      c10::Dispatcher::singleton().findOp({std::string("linattn::") + kSavingDevices, ""});
  const c10::DispatchKey key = c10::computeDispatchKey(at::kFloat, at::kStrided, x.device());
  return kDevices && kDevices->hasKernelForDispatchKey(key);
}

void differentiate(Call& call) {
  const Table& table = call.signature->op->table;
  // A caller of kForward may pass its private results on, so their shapes are the caller's choice.
  if (call.form != Form::kForward)
    call.saves = saves_on_device_of(call.signature->op->first_tensor(call));
  variable_list inputs;
  inputs.reserve(table.arguments.size());
  for_each_input(table, call, [&](const Argument& /*argument*/, const at::Tensor& tensor) {
    inputs.push_back(tensor);
  });
  variable_list outputs = Differentiable::apply(at::TensorList(inputs), &call);
  auto next = outputs.begin();
  for_each_output(table, call,
                  [&](const Result& result) { result.member(call) = std::move(*next++); });
}

// Lets create_graph=True through, and raises only if a second derivative is then asked for.
struct OnceDifferentiable : torch::autograd::Function<OnceDifferentiable> {
  static variable_list forward(AutogradContext* /*context*/, at::TensorList /*inputs*/,
                               Call* call) {
    dispatch_below_autograd(*call->signature, *call);
    variable_list outputs;
    for (const TensorMember& result : call->signature->results) outputs.push_back(result(*call));
    return outputs;
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& /*grads*/) {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "linattn: second derivatives are not supported; linattn.reference "
                                "has them, for short sequences");
  }
};

void differentiate_once(Call& call) {
  variable_list inputs;
  for_each_tensor(call, [&](const Parameter& /*parameter*/, const at::Tensor& tensor) {
    if (tensor.defined()) inputs.push_back(tensor);
  });
  variable_list outputs = OnceDifferentiable::apply(at::TensorList(inputs), &call);
  auto next = outputs.begin();
  for (const TensorMember& result : call.signature->results) result(call) = std::move(*next++);
}

// The first argument on the stack that autograd would have to follow, or null.
const Parameter* first_requiring_grad(const Signature& signature, const Stack& stack) {
  auto next = stack.end() - std::ssize(signature.parameters);
  const Parameter* found = nullptr;
  for (const Parameter& parameter : signature.parameters) {
    const c10::IValue& value = *next++;
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(0).defined(),
                                "linattn: forward-mode differentiation is not supported, but ",
                                parameter.name, " has a tangent");
    if (found == nullptr && tensor.requires_grad() && at::GradMode::is_enabled())
      found = &parameter;
  }
  return found;
}

}  // namespace

void autograd_kernel(const Signature& signature, Stack& stack) {
  const Parameter* requiring_grad = first_requiring_grad(signature, stack);
  if (requiring_grad == nullptr) {
    // The call goes on as it is. So the public operator stays in the graph, and exported models
    // bind to it alone.
    const at::AutoDispatchBelowADInplaceOrView guard;
    signature.handle->callBoxed(stack);
    return;
  }
  TORCH_CHECK(signature.form != Form::kStep, "linattn: ", signature.name,
              " is not differentiable, but ", requiring_grad->name,
              " requires a gradient; call it under torch.no_grad(), or use ",
              (*signature.op)[Form::kWithState].name);
  const std::unique_ptr<Call> call = pop_call(signature, stack);
  (signature.form == Form::kBackward ? differentiate_once : differentiate)(*call);
  push_results(signature, *call, stack);
}

void remember_for_backward(const Operator& op) { remembered_operators().push_back(&op); }

}  // namespace linattn::ops
