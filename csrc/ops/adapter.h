// Turns a Call into a Problem and runs it, the same way for every device.
#pragma once

#include "attention/problem.h"
#include "ops/call.h"

namespace linattn::ops {

using attention::Problem;

struct Backend {
  void (*attend)(const Problem& problem, std::byte* workspace);
  void (*step)(const Problem& problem);
  // What attend() needs from torch's allocator. May be null.
  std::int64_t (*workspace_bytes)(const Problem& problem) = nullptr;
  // Told of each fresh tensor that a kernel is about to fill. May be null.
  void (*will_fill)(const at::Tensor& tensor) = nullptr;
  // Inputs whose rows could start on a multiple of this many bytes, and do not, are copied.
  int row_alignment = 1;
};

Results run_on(const Backend& backend, const Call& call);

}  // namespace linattn::ops
