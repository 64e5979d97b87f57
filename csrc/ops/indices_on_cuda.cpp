#include <ATen/ops/empty.h>

#include "cuda/indices/backend.h"
#include "ops/indices.h"
#include "ops/signature.h"

namespace linattn::ops {
namespace {

using cuda::indices::Target;
using cuda::indices::Targets;

Target target_of(const at::Tensor& x) {
  TORCH_INTERNAL_ASSERT(x.dim() <= Target::kRank);
  Target target{.data = static_cast<std::byte*>(x.mutable_data_ptr()),
                .element_bytes = static_cast<int>(x.element_size())};
  for (int d = 0; d < x.dim(); ++d) {
    target.sizes[d] = x.size(d);
    target.strides[d] = x.stride(d) * x.element_size();
  }
  return target;
}

// Adds x, if it has elements that can hold NaN.
void add_target(Targets& targets, const at::Tensor& x) {
  if (!x.defined() || x.numel() == 0 || !x.is_floating_point()) return;
  TORCH_INTERNAL_ASSERT(targets.count < Targets::kMost);
  targets.all[targets.count++] = target_of(x);
}

// Gives the call a copy of its offsets that is safe to run on, and returns what says whether they
// were wrong. That lives as long as the copy.
const std::int64_t* screen_offsets(const Sequences& sequences, Call& call, const Cuda& device) {
  at::Tensor& offsets = call.signature->op->offsets(call);
  const at::Tensor screened = at::empty({sequences.count + 2}, offsets.options().dtype(at::kLong));
  cuda::indices::screen_offsets(sequences, screened.mutable_data_ptr<std::int64_t>(),
                                device.stream);
  offsets = screened.narrow(0, 0, sequences.count + 1);
  return screened.const_data_ptr<std::int64_t>() + sequences.count + 1;
}

void spoil_results(const std::int64_t* is_wrong, const Call& call, const Cuda& device) {
  Targets results;
  for (const TensorMember& result : call.signature->results) add_target(results, result(call));
  cuda::indices::spoil_results(is_wrong, results, device.stream);
}

void spoil_rows(const Pool& pool, const Call& call, const Cuda& device) {
  Targets state;
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    if (parameter.is_written) add_target(state, tensor);
  });
  const at::Tensor& out = call.signature->results.front()(call);
  cuda::indices::spoil_rows(pool, out.size(0), target_of(out), state, device.stream);
}

}  // namespace

// A step checks its slots only afterwards, which saves a launch. The kernels skip a slot that is
// too large, and whatever the sequences of a repeated one leave in its row is overwritten.
void run_with_checked_indices(void (*run)(Call&, const Cuda&), Call& call, const Cuda& device) {
  const Sequences sequences = sequences_of(call);
  const std::int64_t* is_wrong =
      sequences.offsets ? screen_offsets(sequences, call, device) : nullptr;
  run(call, device);
  if (is_wrong != nullptr) spoil_results(is_wrong, call, device);
  if (const Pool pool = pool_of(call); pool.slots) spoil_rows(pool, call, device);
}

}  // namespace linattn::ops
