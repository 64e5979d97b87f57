#pragma once

#include "ops/stack.h"

namespace linattn::ops {

// The names of the Autocast rules outside C++, in the enum's order.
inline constexpr std::array<std::string_view, 3> kAutocastNames{"keep", "lower",
                                                                "lower_or_float32"};

struct AutocastDevice {
  c10::DeviceType type;
  c10::DispatchKey key;
};

inline constexpr std::array kAutocastDevices{
    AutocastDevice{c10::kCPU, c10::DispatchKey::AutocastCPU},
    AutocastDevice{c10::kCUDA, c10::DispatchKey::AutocastCUDA}};

// The kernel of the public forms under the autocast of this device.
void autocast_kernel(const AutocastDevice& device, const Signature& signature, Stack& stack);

// _autocast(Tensor tensor, str rule, ScalarType lower), for Python that calls the private pair.
void autocast_by_name(Stack& stack);

}  // namespace linattn::ops
