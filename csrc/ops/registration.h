#pragma once

#include <torch/library.h>

#include <initializer_list>

#include "ops/call.h"

namespace linattn::ops {

inline constexpr std::initializer_list<Op> kAllOps = {Op::kAttention, Op::kWithState,
                                                      Op::kDecodeStep, Op::kForward, Op::kBackward};

template <void (*kKernel)(const c10::OperatorHandle&, torch::jit::Stack*)>
void implement_boxed(torch::Library& library, std::initializer_list<Op> ops) {
  for (const Op op : ops)
    library.impl(name_of(op), torch::CppFunction::makeFromBoxedFunction<kKernel>());
}

template <Results (*kRun)(Call)>
void implement(torch::Library& library, std::initializer_list<Op> ops = kAllOps) {
  implement_boxed<boxed<kRun>>(library, ops);
}

}  // namespace linattn::ops
