// The one argument check, for every operator and every back end.
#pragma once

#include <array>

#include "attention/problem.h"
#include "ops/call.h"

namespace linattn::ops {

using attention::FeatureMap, attention::kMaxDim;

// What the check has established. Sizes are symbolic under torch.compile.
struct Checked {
  DType dtype;
  FeatureMap feature_map;
  at::ScalarType state_dtype;
  c10::SymInt sequences;
  c10::SymInt heads;  // of the output
  std::array<c10::SymInt, 4> out;
  std::array<c10::SymInt, 4> kv;
  std::array<c10::SymInt, 3> z;
  std::array<c10::SymInt, 3> centre;  // its last size is 0 when there is none
};

// Looks at no tensor's contents, so it serves meta and fake tensors too.
Checked check(const Call& call);

// A storage can be resized from under its tensor, as sharded training does.
void check_storage(const char* name, const at::Tensor& tensor);

// The rest, for tensors that have memory: storages, offsets on the CPU, and a decode step's
// aliasing.
void check_memory(const Call& call);

}  // namespace linattn::ops
