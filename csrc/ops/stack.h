// Between a Call and the dispatcher's stack of IValues. Every kernel of ours is a boxed one, which
// is why none has to spell out a list of arguments.
#pragma once

#include <ATen/core/stack.h>

#include "ops/signature.h"

namespace linattn::ops {

using torch::jit::Stack;

c10::IValue get_value(const AnyMember& member, const Call& call);
void set_value(const AnyMember& member, Call& call, c10::IValue&& value);

std::unique_ptr<Call> pop_call(const Signature& signature, Stack& stack);
void push_results(const Signature& signature, Call& call, Stack& stack);

}  // namespace linattn::ops
