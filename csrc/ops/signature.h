// What follows from a Table for each of its five forms.
#pragma once

#include "ops/table.h"

namespace c10 {
class OperatorHandle;
}

namespace linattn::ops {

// An argument as one form takes it.
struct Parameter {
  std::string name;
  AnyMember member;
  const char* default_value = nullptr;
  bool may_be_none = false;
  bool is_written = false;
  const Argument* argument = nullptr;  // null for those that the private pair adds
};

struct Signature {
  const Operator* op = nullptr;
  Form form = Form::kPlain;
  const char* name = nullptr;  // null if the operator lacks this form
  std::vector<Parameter> parameters;
  std::vector<TensorMember> results;
  std::shared_ptr<c10::OperatorHandle> handle;  // set by Library::define

  std::string schema() const;
};

struct Operator {
  explicit Operator(Table described);
  Operator(const Operator&) = delete;  // its signatures point into it

  const Signature& operator[](Form form) const { return signatures[static_cast<int>(form)]; }

  // The table's first tensor, which sets the device.
  const at::Tensor& first_tensor(const Call& call) const {
    return std::get<TensorMember>(table.arguments.front().member)(call);
  }

  Table table;
  std::array<Signature, 5> signatures;
  TensorMember offsets;  // the argument named cu_seqlens, if there is one
  TensorMember slots;    // likewise
};

// Makes `call` one of this form, with the arguments that it holds.
inline void bind(Call& call, const Signature& signature) {
  call.signature = &signature;
  call.form = signature.form;
  call.returns_state |= signature.form == Form::kWithState;
}

// Calls visit(parameter, tensor) for each tensor that the call takes, given or not.
template <class CallOrConst, class Visit>
void for_each_tensor(CallOrConst& call, Visit visit) {
  for (const Parameter& parameter : call.signature->parameters) {
    if (const auto* member = std::get_if<TensorMember>(&parameter.member))
      visit(parameter, (*member)(call));
  }
}

}  // namespace linattn::ops
