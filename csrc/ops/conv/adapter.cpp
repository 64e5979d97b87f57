#include "ops/conv/adapter.h"

#include "ops/conv/call.h"
#include "ops/views.h"

namespace linattn::ops::conv {
namespace {

// [B, T, C] as the rows of one head. A single token is that already, which saves a step two views.
at::Tensor with_head(const at::Tensor& x) { return x.size(1) == 1 ? x : x.unsqueeze(1); }

// The options, the sizes and the inputs.
Problem make_problem(const ConvCall& call, Views& views) {
  Problem problem;
  problem.dtype = call.dtype;
  problem.silu = call.activation.has_value();
  problem.taps = static_cast<int>(call.weight.size(1));
  problem.channels = c10::checked_convert<int>(call.x.size(2), "a number of channels");
  problem.batch = call.x.size(0);
  const std::int64_t length = call.x.size(1);
  const std::int64_t sequences =
      call.cu_seqlens.defined() ? call.cu_seqlens.size(0) - 1 : problem.batch;
  problem.sequences = {view_integers(call.cu_seqlens), sequences, length};
  problem.pool = call.pool(call.state);
  problem.mask = view_mask(call.key_padding_mask);
  problem.x = views.input(with_head(call.x));
  problem.weight = input_planes(call.weight);
  problem.bias = input_planes(call.bias);
  return problem;
}

void run_forward(const Backend& backend, const ConvCall& call, Views& views, Problem& problem) {
  const bool is_step = call.form == Form::kStep;
  problem.out = views.result(with_head(call.out));
  problem.final = written_planes(is_step ? call.state : call.final_state);
  problem.keeps_oldest = call.keeps_oldest;
  problem.initial = is_step ? problem.final : input_planes(call.state);
  backend.convolve(problem);
}

void run_backward(const Backend& backend, const ConvCall& call, Views& views, Problem& problem) {
  problem.backward = true;
  problem.initial = input_planes(call.state);
  problem.grad.out = views.input(with_head(call.grad_out));
  problem.grad.final = input_planes(call.grad_final_state);
  problem.grad.x = views.result(with_head(call.grad_x));
  problem.grad.initial = written_planes(call.grad_state);
  const at::Tensor shares = empty_in_state_dtype(
      call.x, {backend.share_count(problem), 1, problem.taps + 1, problem.channels});
  problem.grad.shares = views.result(shares);
  backend.convolve(problem);
  const at::Tensor totals = shares.squeeze(1).sum(0);
  call.grad_weight.copy_(totals.narrow(0, 0, problem.taps).t());
  if (call.grad_bias.defined()) call.grad_bias.copy_(totals[problem.taps]);
}

}  // namespace

void run_on(const Backend& backend, const Call& any_call) {
  const auto& call = static_cast<const ConvCall&>(any_call);
  if (call.weight.size(1) > linattn::conv::kMaxTaps) return run_wide(backend, call);
  Views views(call.x, 1, 1);
  Problem problem = make_problem(call, views);
  (call.form == Form::kBackward ? run_backward : run_forward)(backend, call, views, problem);
}

}  // namespace linattn::ops::conv
