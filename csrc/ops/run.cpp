#include "ops/run.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>

#include "linattn/invariance.h"
#include "ops/check.h"
#include "ops/indices.h"
#include "ops/serving.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops {
namespace {

bool is_state(const Parameter& parameter) {
  return parameter.argument != nullptr && parameter.argument->is_state;
}

bool is_required(const Parameter& parameter) {
  return !parameter.may_be_none && !is_state(parameter);
}

std::vector<std::string> tensor_names(const Call& call,
                                      const std::function<bool(const Parameter&)>& include) {
  std::vector<std::string> names;
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& /*tensor*/) {
    if (include(parameter)) names.push_back(parameter.name);
  });
  return names;
}

// "a, b and c"
std::string in_words(const std::vector<std::string>& names) {
  std::string text = names.front();
  for (std::size_t i = 1; i < names.size(); ++i)
    text.append(i + 1 < names.size() ? ", " : " and ").append(names[i]);
  return text;
}

// The message names the caller's required tensors, or else those that autograd adds.
std::string requirement(const Call& call, const Parameter& missing) {
  const auto names = tensor_names(call, [&](const Parameter& other) {
    return is_required(other) && (other.argument == nullptr) == (missing.argument == nullptr);
  });
  return in_words(names) + (names.size() == 1 ? " must be a tensor" : " must be tensors");
}

std::string state_requirement(const Call& call) {
  const auto names = tensor_names(call, is_state);
  if (names.size() == 1) return "state must be a tensor";
  return (names.size() == 2 ? "state must have both " : "state must have ") + in_words(names);
}

// The name of a part of the state, as the caller of a Python function knows it.
std::string state_name(const Call& call, const Parameter& part) {
  constexpr std::string_view kPrefix = "state_";  // of a part that is named like an operand
  if (tensor_names(call, is_state).size() == 1) return part.name;
  return "state." + part.name.substr(part.name.starts_with(kPrefix) ? kPrefix.size() : 0);
}

void check_presence(const Call& call) {
  const Parameter* missing_part = nullptr;
  bool needs_state = call.form == Form::kStep;
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    if (tensor.defined()) {
      needs_state |= is_state(parameter);
      return;
    }
    LINATTN_REQUIRE_TYPE(!is_required(parameter), requirement(call, parameter), ", got None");
    if (missing_part == nullptr && is_state(parameter)) missing_part = &parameter;
  });
  LINATTN_REQUIRE(!needs_state || missing_part == nullptr, state_requirement(call),
                  ", got None for ", missing_part->name);
}

void check_placement(const Call& call) {
  const Operator& op = *call.signature->op;
  const at::Device device = op.first_tensor(call).device();
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    LINATTN_REQUIRE_TYPE(tensor.layout() == at::kStrided && !tensor.is_nested(), parameter.name,
                         " must be a dense tensor, got a ",
                         tensor.is_nested() ? "nested" : "sparse", " one");
    LINATTN_REQUIRE(tensor.device() == device, parameter.name, " must be on ",
                    op.table.arguments.front().name, "'s device, ", device, ", got ",
                    tensor.device());
  });
}

// Whether each dimension steps over all that the finer ones span.
bool has_distinct_elements(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return true;
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 4> dimensions;
  for (int d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) dimensions.emplace_back(tensor.stride(d), tensor.size(d));
  }
  std::sort(dimensions.begin(), dimensions.end());
  std::int64_t span = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= span) return false;
    span += stride * (size - 1);
  }
  return true;
}

void check_writable(const Call& call, const Parameter& part, const at::Tensor& written) {
  LINATTN_REQUIRE(has_distinct_elements(written), state_name(call, part),
                  " is updated in place and must not overlap itself, got strides ",
                  written.strides(), " for shape ", written.sizes(), "; clone it first");
  LINATTN_REQUIRE(!written.is_inference() || c10::InferenceMode::is_enabled(),
                  state_name(call, part),
                  " was made in inference mode and cannot be updated outside it; clone it first");
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& other) {
    if (!other.defined() || &parameter == &part) return;
    const at::MemOverlapStatus overlap = at::get_overlap_status(written, other);
    LINATTN_REQUIRE(
        overlap != at::MemOverlapStatus::Full && overlap != at::MemOverlapStatus::Partial,
        state_name(call, part), " is updated in place and must not share memory with ",
        parameter.name);
  });
}

void check_memory(const Call& call) {
  for_each_tensor(call, [](const Parameter& parameter, const at::Tensor& tensor) {
    if (tensor.defined()) check_storage(parameter.name.c_str(), tensor);
  });
  if (call.form != Form::kStep) return;
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    if (parameter.is_written) check_writable(call, parameter, tensor);
  });
}

// A schema cannot return None, so a result that the call does not have is an empty vector.
void fill_absent_results(Call& call) {
  for (const TensorMember& result : call.signature->results) {
    if (!result(call).defined())
      result(call) = empty_in_state_dtype(call.signature->op->first_tensor(call), {0});
  }
}

// A step with `accepted` only advances the states, so its output has no tokens.
void drop_unread_output(Call& call) {
  const RecurrentCall* recurrent = as_recurrent(call);
  if (recurrent == nullptr || !recurrent->accepted.defined()) return;
  at::Tensor& out = call.signature->results.front()(call);
  c10::SymDimVector sizes(out.sym_sizes().begin(), out.sym_sizes().end());
  sizes[call.signature->op->table.token_dim] = 0;
  out = empty_in_dtype_of(out, sizes);
}

// Whether a step may copy states between rows, which it does even without tokens.
bool copies_states(const Call& call) {
  const RecurrentCall* step = as_recurrent(call);
  if (step == nullptr || (!step->read_slots.defined() && !step->snapshot_slots.defined()))
    return false;
  bool has_elements = false;
  for_each_tensor(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    has_elements |= parameter.is_written && tensor.numel() > 0;
  });
  return has_elements && step->count_sequences() > 0;
}

// Whether an output or a new state has elements; in a backward call, whether one's gradient has.
bool has_work(const Call& call) {
  return std::ranges::any_of(call.signature->op->table.results, [&](const Result& result) {
    const TensorMember& member = call.form == Form::kBackward ? result.gradient : result.member;
    if (result.kind == Result::Kind::kPrivate || !member) return false;
    return member(call).defined() && member(call).numel() > 0;
  });
}

// Takes the kernel's place, whose tasks could be many even so: a batch may be huge beside a length
// of 0. The results that have elements, such as a weight's gradient, are 0.
void run_without_work(Call& call) {
  if (call.signature->op->first_tensor(call).is_cpu()) refuse_wrong_indices(call);
  for (const TensorMember& result : call.signature->results) {
    if (result(call).defined()) result(call).zero_();
  }
}

// All that can be checked without memory, so on meta and fake tensors too.
void check_call(Call& call) {
  check_presence(call);
  check_placement(call);
  call.check();
}

}  // namespace

void run_on_shapes(Call& call) {
  check_call(call);
  call.allocate_results();
  fill_absent_results(call);
  drop_unread_output(call);
}

void run_kernel(const Kernel& kernel, Call& call) {
  // The private pair may be called under autocast, which on CUDA would widen the adapters' sums.
  const c10::impl::ExcludeDispatchKeyGuard plain_tensor_operations(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  check_call(call);
  check_memory(call);
  call.allocate_results();
  call.is_invariant = is_batch_invariant();
  has_work(call) || copies_states(call) ? kernel(call) : run_without_work(call);
  fill_absent_results(call);
  if (call.form != Form::kStep) return;
  drop_unread_output(call);
  for_each_tensor(call, [](const Parameter& parameter, const at::Tensor& tensor) {
    if (parameter.is_written) tensor.unsafeGetTensorImpl()->bump_version();
  });
}

}  // namespace linattn::ops
