#include "ops/norm/adapter.h"

#include <array>

#include "ops/check.h"
#include "ops/norm/call.h"
#include "ops/views.h"

namespace linattn::ops::norm {
namespace {

using linattn::norm::Input;
using linattn::norm::kRowDims;
using linattn::norm::Output;

// Kernels take any mix of dtypes, except float64 beside a narrower one.
bool fits_kernels(const at::Tensor& other, const at::Tensor& x) {
  return !other.defined() || state_dtype_for(other) == state_dtype_for(x);
}

// The tensor itself if the kernels can read it, or else a copy.
at::Tensor readable(const at::Tensor& given, const at::Tensor& x) {
  if (!given.defined()) return given;
  return with_adjacent_columns(fits_kernels(given, x) ? given : given.to(state_dtype_for(x)));
}

// The result itself if the kernels can write it, or else a stand-in.
at::Tensor writable(const at::Tensor& result, const at::Tensor& x) {
  return fits_kernels(result, x) ? result : empty_in_state_dtype(x, result.sym_sizes());
}

Input input_of(const at::Tensor& x) {
  if (!x.defined()) return {};
  return {static_cast<const std::byte*>(x.const_data_ptr()), kernel_dtype("an input", x)};
}

Output output_of(const at::Tensor& x) {
  if (!x.defined()) return {};
  ask_for_huge_pages(x);
  return {static_cast<std::byte*>(x.mutable_data_ptr()), kernel_dtype("a result", x)};
}

// x, the gate and the output's gradient.
using Tokens = std::array<at::Tensor, 3>;

// Gives the problem its sizes and its views of the tokens. Neighbouring dimensions become one where
// all three tensors allow it. Returns false if more than kRowDims remain.
bool view_tokens(const Tokens& tokens, Problem& problem) {
  std::array<Input, 3> views{input_of(tokens[0]), input_of(tokens[1]), input_of(tokens[2])};
  std::ranges::fill(problem.sizes, 1);
  const auto sizes = tokens[0].sizes();
  int merged = kRowDims;
  for (auto d = std::ssize(sizes) - 2; d >= 0; --d) {
    if (sizes[d] == 1) continue;
    const auto stride = [&](std::size_t i) {
      return views[i] ? tokens[i].stride(d) * size_of(views[i].dtype) : 0;
    };
    const auto continues = [&](std::size_t i) {
      return stride(i) == views[i].strides[merged] * problem.sizes[merged];
    };
    if (merged == kRowDims || !(continues(0) && continues(1) && continues(2))) {
      if (--merged < 0) return false;
      for (std::size_t i = 0; i < views.size(); ++i) views[i].strides[merged] = stride(i);
    }
    problem.sizes[merged] *= sizes[d];
  }
  problem.x = views[0];
  problem.gate = views[1];
  problem.grad.out = views[2];
  return true;
}

// The options and the channels.
Problem make_problem(const NormCall& call) {
  const int channels = c10::checked_convert<int>(call.x.size(-1), "a number of channels");
  Problem problem;
  problem.group_size = static_cast<int>(call.group_size.value_or(channels));
  problem.groups = channels / problem.group_size;
  problem.eps = call.eps;
  problem.silu = call.activation == "silu";
  problem.gate_first = call.gate_first;
  problem.backward = call.form == Form::kBackward;
  return problem;
}

void run_backward(const Backend& backend, const NormCall& call, Problem& problem) {
  const at::Tensor grad_gate = writable(call.grad_gate, call.x);
  at::Tensor grad_weight = writable(call.grad_weight, call.x);
  at::Tensor shares;
  if (grad_weight.defined())
    shares = empty_in_state_dtype(call.x, {backend.share_count(problem), problem.channels()});
  problem.grad.x = output_of(call.grad_x);
  problem.grad.gate = output_of(grad_gate);
  problem.grad.weight = output_of(grad_weight);
  problem.grad.shares = output_of(shares);
  backend.normalize(problem);
  if (shares.defined() && !backend.sums_shares) grad_weight = shares.sum(0);
  if (!grad_gate.is_same(call.grad_gate)) call.grad_gate.copy_(grad_gate);
  if (!grad_weight.is_same(call.grad_weight)) call.grad_weight.copy_(grad_weight);
}

}  // namespace

void run_on(const Backend& backend, const Call& any_call) {
  const auto& call = static_cast<const NormCall&>(any_call);
  Problem problem = make_problem(call);
  const at::Tensor weight = readable(call.weight, call.x);
  problem.weight = input_of(weight);
  Tokens tokens{readable(call.x, call.x), readable(call.gate, call.x),
                readable(call.grad_out, call.x)};
  // On a GPU the order of a sum depends on how the rows are aligned. Copies are all aligned alike.
  if ((call.is_invariant && !call.x.is_cpu()) || !view_tokens(tokens, problem)) {
    for (at::Tensor& tensor : tokens) {
      if (tensor.defined()) tensor = tensor.clone(at::MemoryFormat::Contiguous);
    }
    view_tokens(tokens, problem);
  }
  if (problem.backward) return run_backward(backend, call, problem);
  problem.out = output_of(call.out);
  backend.normalize(problem);
}

}  // namespace linattn::ops::norm
