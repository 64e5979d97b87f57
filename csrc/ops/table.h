// How an operator describes itself. Its schemas, saved tensors, order of gradients, autocast and
// vmap rules, and the checks that need no knowledge of shapes all follow from its Table.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ops/call.h"

namespace linattn::ops {

// A member of an operator's own struct, reached through the base class.
template <class T>
class Member {
 public:
  Member() = default;
  template <class Derived>
  Member(T Derived::* pointer) : pointer_(static_cast<T Call::*>(pointer)) {}

  explicit operator bool() const { return pointer_ != nullptr; }
  T& operator()(Call& call) const { return call.*pointer_; }
  const T& operator()(const Call& call) const { return call.*pointer_; }

 private:
  T Call::* pointer_ = nullptr;
};

using TensorMember = Member<at::Tensor>;  // an undefined tensor stands for None

// The member's type is the argument's type in the schemas.
using AnyMember = std::variant<TensorMember, Member<bool>, Member<std::int64_t>, Member<double>,
                               Member<std::optional<double>>, Member<std::string>,
                               Member<std::optional<std::string>>, Member<c10::SymInt>,
                               Member<std::optional<std::int64_t>>>;

// What autocast does to a floating tensor other than a float64 one.
enum class Autocast : std::uint8_t {
  kKeep,
  kLower,           // to the lower precision, as for scaled_dot_product_attention
  kLowerOrFloat32,  // to float32, unless it is in the lower precision already
};

// A batch_rank that no tensor reaches: for offsets, and for weights that the batch shares.
inline constexpr int kNoBatch = 1000;

// A bool argument of the backward call that says whether a gradient is wanted, for one that costs
// work of its own. Other gradients are computed whenever their tensor is given.
struct Wanted {
  const char* name = nullptr;
  Member<bool> member = {};
};

// No argument is keyword-only, since torch.library cannot wrap such tensors.
struct Argument {
  const char* name;
  AnyMember member;
  const char* default_value = nullptr;  // as a schema writes it; a tensor's can only be "None"
  // The public forms that take it; by default all. In the others the member keeps its initial
  // value. The private pair takes all that kPlain or kWithState does; {kForward} is for it alone.
  std::vector<Form> only_in = {};
  // A part of the state, which kWithState may be given and kStep updates. kPlain takes none.
  bool is_state = false;
  TensorMember gradient = {};  // where kBackward leaves it, if the tensor is differentiable
  Wanted wanted = {};
  Autocast autocast = Autocast::kKeep;
  // With at least this many dimensions, the tensor's first is the batch. vmap folds its slices into
  // the batch if that holds for every tensor, and otherwise makes one call for each.
  int batch_rank = 1;
};

// The outputs come first, then the new state, then what only kForward returns.
struct Result {
  enum class Kind : std::uint8_t { kOutput, kState, kPrivate };

  const char* name;
  Kind kind;
  TensorMember member;
  TensorMember gradient = {};  // kBackward's argument grad_<name>; a private result has none
  bool saved = false;          // kBackward takes the result too, as it does every argument
};

struct Table {
  // In the order of Form. An operator without a state has null for kWithState and kStep.
  std::array<const char*, 5> names;
  std::unique_ptr<Call> (*make_call)();
  int token_dim = 1;  // of the first argument: the dimension that cu_seqlens divides
  // The first is a required tensor, whose device is the call's. Saved models bind to the schemas:
  // they may gain defaulted arguments at the end, and must not change otherwise.
  std::vector<Argument> arguments;
  std::vector<Result> results;
};

template <class Derived>
std::unique_ptr<Call> make_call() {
  return std::make_unique<Derived>();
}

}  // namespace linattn::ops
