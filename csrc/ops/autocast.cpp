#include "ops/autocast.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "ops/check.h"

// From <ATen/autocast_mode.h>, which includes the declaration of every operator in ATen and would
// double the headers that the machinery parses.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace linattn::ops {
namespace {

// cached_cast passes over tensors that are float64, not floating, or not on `device`.
at::Tensor apply_autocast(Autocast rule, const at::Tensor& tensor, at::ScalarType lower,
                          c10::DeviceType device) {
  if (rule == Autocast::kKeep || tensor.scalar_type() == lower) return tensor;
  return at::autocast::cached_cast(rule == Autocast::kLower ? lower : at::kFloat, tensor, device);
}

bool names_uncast_features(const c10::IValue& value) {
  return value.isString() && value.toStringView() == kUncastFeatures;
}

}  // namespace

void autocast_kernel(const AutocastDevice& device, const Signature& signature, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(device.key);
  const at::ScalarType lower = at::autocast::get_autocast_dtype(device.type);
  auto next = stack.end() - std::ssize(signature.parameters);
  if (std::any_of(next, stack.end(), names_uncast_features)) {
    signature.handle->callBoxed(stack);
    return;
  }
  for (const Parameter& parameter : signature.parameters) {
    c10::IValue& value = *next++;
    // A cast of a state that is updated in place would take the update with it.
    if (value.isTensor() && value.toTensor().defined() && !parameter.is_written)
      value = apply_autocast(parameter.argument->autocast, value.toTensor(), lower, device.type);
  }
  signature.handle->callBoxed(stack);
}

void autocast_by_name(Stack& stack) {
  const at::ScalarType lower = torch::jit::pop(stack).toScalarType();
  const std::string name = torch::jit::pop(stack).toStringRef();
  const at::Tensor tensor = torch::jit::pop(stack).toTensor();
  const auto* found = std::ranges::find(kAutocastNames, name);
  LINATTN_REQUIRE(found != kAutocastNames.end(), "there is no autocast rule '", name, "'");
  const auto rule = static_cast<Autocast>(found - kAutocastNames.begin());
  stack.emplace_back(apply_autocast(rule, tensor, lower, tensor.device().type()));
}

}  // namespace linattn::ops
