// The size of the checkpoints that spare a GPU's backward pass a second forward sweep. It follows
// from shapes and options alone, so it is the same for fake tensors, and in a build without CUDA.
#include "cuda/attention/backend.h"
#include "cuda/attention/gated/saved.h"
#include "ops/attention/call.h"
#include "ops/check.h"

namespace linattn::ops::attention {
namespace {

// The part of a Problem that chooses the kernels. A compiled program is fixed to these widths.
linattn::attention::Problem options_of(const AttentionCall& call) {
  const auto width_of = [](const at::Tensor& x) {
    if (!x.defined()) return 0;
    return x.dim() == 4 ? static_cast<int>(x.sym_size(3).guard_int(__FILE__, __LINE__)) : 1;
  };
  linattn::attention::Problem problem;
  problem.dtype = call.checked.dtype;
  problem.feature_map = call.checked.feature_map;
  problem.causal = call.is_causal;
  problem.normalize = call.normalize;
  problem.ignores_queries = call.ignores_queries;
  problem.raw_gates = call.raw_gates;
  if (size_of(problem.dtype) != 2 || !cuda::attention::gated::can_save(problem)) return problem;
  problem.key_dim = width_of(call.key);
  problem.value_dim = width_of(call.value);
  problem.log_decay.width = width_of(call.log_decay);
  problem.beta.width = width_of(call.beta);
  problem.state_space.dt.width = width_of(call.state_space.dt);
  static std::byte never_read;
  if (call.state_space.gate.defined()) problem.state_space.gate.data = &never_read;
  return problem;
}

}  // namespace

void plan_checkpoints(AttentionCall& call) {
  namespace backend = cuda::attention;
  if (!call.saves) return;
  const backend::Problem problem = options_of(call);
  Checked& checked = call.checked;
  checked.has_checkpoints = backend::gated::can_save(problem) &&
                            backend::kernels_for(problem) == backend::Kernels::kGated;
  if (!checked.has_checkpoints) return;
  const auto& [batch, heads, length, width] = checked.out;
  const c10::SymInt sequences = call.cu_seqlens.defined() ? checked.kv[0] : 1;
  const c10::SymInt bytes =
      backend::gated::saved_bytes(problem, length.max(1), sequences, call.kv.defined());
  // A size that is 0 for some lengths would tie a compiled program to the others.
  checked.saved = {batch, heads, bytes + backend::kRowAlignment};
}

at::ScalarType saved_dtype(const AttentionCall& call) {
  return call.checked.has_checkpoints ? at::kByte : state_dtype_for(call.query);
}

}  // namespace linattn::ops::attention
