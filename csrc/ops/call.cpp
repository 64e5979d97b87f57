#include "ops/call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <bitset>

namespace linattn::ops {
namespace {

constexpr std::array kNames{"linear_attention", "linear_attention_with_state", "decode_step",
                            "_forward", "_backward"};

// An operator, and which of for_each_argument's fields its schema takes, in that same order.
struct Signature {
  c10::OperatorHandle handle;
  std::bitset<32> takes;
};

Signature find_signature(const std::string& name) {
  const std::string qualified = "linattn::" + name;
  Signature signature{c10::Dispatcher::singleton().findSchemaOrThrow(qualified.c_str(), ""), {}};
  const auto& arguments = signature.handle.schema().arguments();
  auto next = arguments.begin();
  std::size_t field = 0;
  const Call call;
  for_each_argument(call, [&](const char* argument, const auto& /*value*/) {
    const bool taken = next != arguments.end() && next->name() == argument;
    signature.takes[field++] = taken;
    if (taken) ++next;
  });
  TORCH_INTERNAL_ASSERT(next == arguments.end(), qualified, " has an argument that Call lacks");
  return signature;
}

const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = [] {
    std::vector<Signature> found;
    found.reserve(kNames.size());
    for (const char* name : kNames) found.push_back(find_signature(name));
    return found;
  }();
  return all;
}

template <class CallOrConst, class Visit>
void for_each_taken(const Signature& signature, CallOrConst& call, Visit visit) {
  std::size_t field = 0;
  for_each_argument(call, [&](const char* /*name*/, auto& value) {
    if (signature.takes[field++]) visit(value);
  });
}

}  // namespace

const char* name_of(Op op) { return kNames.at(static_cast<std::size_t>(op)); }

Call pop_call(const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  const auto signature = std::ranges::find(signatures(), handle, &Signature::handle);
  Call call;
  call.op = static_cast<Op>(signature - signatures().begin());
  call.options.is_causal = true;  // unless the schema has a say
  call.returns_state = call.op == Op::kWithState;
  const auto first = stack.end() - static_cast<std::ptrdiff_t>(signature->takes.count());
  auto next = first;
  for_each_taken(*signature, call, [&]<class Field>(Field& field) {
    if (!next->isNone()) field = std::move(*next).template to<Field>();
    ++next;
  });
  stack.erase(first, stack.end());
  return call;
}

void push_results(Results results, torch::jit::Stack& stack) {
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
}

Results dispatch(const Call& call) {
  const Signature& signature = signatures()[static_cast<std::size_t>(call.op)];
  torch::jit::Stack stack;
  stack.reserve(signature.takes.count());
  for_each_taken(signature, call, [&]<class Field>(const Field& field) {
    if constexpr (std::is_same_v<Field, at::Tensor>) {
      stack.push_back(field.defined() ? c10::IValue(field) : c10::IValue());
    } else {
      stack.emplace_back(field);
    }
  });
  signature.handle.callBoxed(stack);
  Results results;
  for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
  return results;
}

}  // namespace linattn::ops
