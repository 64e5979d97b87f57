#pragma once

#include <torch/library.h>

#include <initializer_list>

#include "ops/call.h"

namespace linattn::ops {

inline constexpr std::initializer_list<Op> kAllOps = {Op::kAttention, Op::kWithState,
                                                      Op::kDecodeStep, Op::kForward, Op::kBackward};

template <Results (*kRun)(Call)>
void implement(torch::Library& library, std::initializer_list<Op> ops = kAllOps) {
  for (const Op op : ops) {
    library.impl(name_of(op), torch::CppFunction::makeFromBoxedFunction<&boxed<kRun>>());
  }
}

}  // namespace linattn::ops
