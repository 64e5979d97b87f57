#include <ATen/ops/empty.h>

#include "base/pool_faults.h"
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

// Gives the call a copy of its offsets, and a step one of its slots, that are safe to run on.
// Returns what says whether the offsets were wrong. That lives as long as the copies.
const std::int64_t* screen_offsets(Call& call, const Cuda& device) {
  const Operator& op = *call.signature->op;
  const Sequences sequences = sequences_of(call);
  const std::int64_t count = sequences.count;
  const bool is_step = call.form == Form::kStep;
  const at::Tensor screened =
      at::empty({count + 2 + (is_step ? count : 0)}, op.offsets(call).options().dtype(at::kLong));
  auto* const numbers = screened.mutable_data_ptr<std::int64_t>();
  cuda::indices::screen_offsets(sequences, pool_of(call).slots,
                                {.offsets = numbers,
                                 .is_wrong = numbers + count + 1,
                                 .slots = is_step ? numbers + count + 2 : nullptr},
                                device.stream);
  op.offsets(call) = screened.narrow(0, 0, count + 1);
  if (is_step) op.slots(call) = screened.narrow(0, count + 2, count);
  return numbers + count + 1;
}

void spoil_results(const std::int64_t* is_wrong, const Call& call, const Cuda& device) {
  Targets results;
  for (const TensorMember& result : call.signature->results) add_target(results, result(call));
  cuda::indices::spoil_results(is_wrong, results, device.stream);
}

void spoil_step(const std::int64_t* is_wrong, const Call& call, const Cuda& device) {
  cuda::indices::Step step{.sequences = sequences_of(call),
                           .pool = pool_of(call),
                           .has_wrong_offsets = is_wrong,
                           .out = target_of(call.signature->results.front()(call))};
  if (step.sequences.offsets) {
    const int token_dim = call.signature->op->table.token_dim;
    std::swap(step.out.sizes[0], step.out.sizes[token_dim]);
    std::swap(step.out.strides[0], step.out.strides[token_dim]);
  }
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    if (parameter.is_written) add_target(step.state, tensor);
  });
  cuda::indices::spoil_step(step, device.stream);
}

}  // namespace

// A step checks its indices only afterwards, which saves a launch. The kernels skip a sequence with
// one that is out of range, and whatever sequences in conflict leave in their rows is overwritten.
void run_with_checked_indices(void (*run)(Call&, const Cuda&), Call& call, const Cuda& device) {
  const std::int64_t* is_wrong =
      sequences_of(call).offsets ? screen_offsets(call, device) : nullptr;
  run(call, device);
  if (is_wrong == nullptr && !has_indices(pool_of(call))) return;
  (call.form == Form::kStep ? spoil_step : spoil_results)(is_wrong, call, device);
}

}  // namespace linattn::ops
