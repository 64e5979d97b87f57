#include "ops/conv/adapter.h"

#include "ops/check.h"
#include "ops/conv/call.h"
#include "ops/views.h"

namespace linattn::ops::conv {
namespace {

using linattn::conv::Taps;

// x is [N, C, taps], [C, taps] or [C].
Taps taps_at(const at::Tensor& x, const void* data) {
  const std::int64_t size = x.element_size();
  const bool has_rows = x.dim() == 3;
  return {static_cast<std::byte*>(const_cast<void*>(data)), has_rows ? x.stride(0) * size : 0,
          x.stride(has_rows ? 1 : 0) * size, x.stride(-1) * size, kernel_dtype("a weight", x)};
}

bool has_elements(const at::Tensor& x) { return x.defined() && x.numel() != 0; }

Taps input_taps(const at::Tensor& x) {
  return has_elements(x) ? taps_at(x, x.const_data_ptr()) : Taps{};
}

Taps written_taps(const at::Tensor& x) {
  return has_elements(x) ? taps_at(x, x.mutable_data_ptr()) : Taps{};
}

// The options, the sizes and the inputs.
Problem make_problem(const ConvCall& call, Views& views) {
  Problem problem;
  problem.dtype = call.dtype;
  problem.silu = call.activation.has_value();
  problem.taps = static_cast<int>(call.weight.size(1));
  problem.channels = c10::checked_convert<int>(call.x.size(2), "a number of channels");
  problem.batch = call.x.size(0);
  const std::int64_t length = call.x.size(1);
  const std::int64_t rows = call.state_shape[0].expect_int();
  problem.sequences = {view_offsets(call.cu_seqlens, length),
                       call.form == Form::kStep ? problem.batch : rows, length};
  problem.pool = view_pool(call.slots, rows);
  problem.mask = view_mask(call.key_padding_mask);
  problem.x = views.input(call.x.unsqueeze(1));
  problem.weight = input_taps(call.weight);
  problem.bias = input_taps(call.bias);
  return problem;
}

void run_forward(const Backend& backend, const ConvCall& call, Views& views, Problem& problem) {
  const bool is_step = call.form == Form::kStep;
  problem.out = views.result(call.out.unsqueeze(1));
  problem.final = written_taps(is_step ? call.state : call.final_state);
  problem.initial = is_step ? problem.final : input_taps(call.state);
  backend.convolve(problem);
}

void run_backward(const Backend& backend, const ConvCall& call, Views& views, Problem& problem) {
  problem.backward = true;
  problem.initial = input_taps(call.state);
  problem.grad.out = views.input(call.grad_out.unsqueeze(1));
  problem.grad.final = input_taps(call.grad_final_state);
  problem.grad.x = views.result(call.grad_x.unsqueeze(1));
  problem.grad.initial = written_taps(call.grad_state);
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
  Views views(call.x, 1, 1);
  Problem problem = make_problem(call, views);
  (call.form == Form::kBackward ? run_backward : run_forward)(backend, call, views, problem);
}

}  // namespace linattn::ops::conv
