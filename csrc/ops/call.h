// One call of an operator. Each operator derives a struct with a member for every argument, result
// and gradient, and its table (table.h) tells the machinery which member is which.
#pragma once

#include <cstdint>
#include <string_view>

namespace linattn::ops {

// An operator's entries in torch's dispatcher. One without a state lacks kWithState and kStep.
enum class Form : std::uint8_t {
  kPlain,
  kWithState,  // continues from a state, and returns the new one
  kStep,       // updates the state in place, and is not differentiable
  kForward,    // the private pair that autograd runs for the first two
  kBackward,
};

// A private feature_map: "identity", in a call that autocast leaves alone. TorchScript cannot turn
// autocast off, so its layers pass exponential features under this name to keep their range.
inline constexpr std::string_view kUncastFeatures = "_uncast";

struct Operator;
struct Signature;

struct Call {
  const Signature* signature = nullptr;
  Form form = Form::kPlain;
  bool returns_state = false;
  // Whether kForward keeps checkpoints for kBackward, in an operator whose table lists this member.
  // Autograd sets it by the device, which the kernels for fake tensors cannot see.
  bool saves = false;
  // Whether the caller is in the mode of linattn/invariance.h. It is known only to the kernels.
  bool is_invariant = false;

  virtual ~Call() = default;

  // Refuses what the operator cannot take. Its required tensors are there, dense and on one device.
  // This also runs on meta and fake tensors, so it reads no contents and only symbolic sizes.
  virtual void check() = 0;

  // After check(), allocates the results that this call has; for kBackward, the gradients.
  virtual void allocate_results() = 0;
};

}  // namespace linattn::ops
