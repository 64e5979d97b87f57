// A second operator, which exists to test that a table is all the machinery needs:
//   total_t = total_{t-1} + gain * x_t + offset_t,   out_t = total_t
// x, offset and out are [B, T, C], gain is [C] and the state is [B, C].
#include <ATen/TensorOperators.h>

#include "ops/check.h"
#include "ops/library.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops {
namespace {

struct GainCall final : Call {
  at::Tensor x, offset, state, gain;
  std::int64_t power = 1;  // of the gain
  at::Tensor out, final_state, factor;
  at::Tensor grad_out, grad_final_state;
  bool wants_gain_grad = false;
  at::Tensor grad_x, grad_offset, grad_state, grad_gain;

  void check() override {
    kernel_dtype("x", x);
    check_rank("x", x, "[B, T, C]", 3);
    if (offset.defined()) check_shape("offset", offset, "[B, T, C]", x.sym_sizes());
    if (gain.defined()) check_shape("gain", gain, "[C]", {x.sym_size(2)});
    if (state.defined()) {
      check_dtype("state", state, state_dtype_for(x));
      check_shape("state", state, "[B, C]", {x.sym_size(0), x.sym_size(2)});
    }
  }

  void allocate_results() override {
    const auto like = [](const at::Tensor& t) {
      return t.defined() ? empty_in_dtype_of(t, t.sym_sizes()) : t;
    };
    const auto per_channel = [&] {
      return empty_in_state_dtype(x, {x.sym_size(0), x.sym_size(2)});
    };
    if (form == Form::kBackward) {
      grad_x = like(x);
      grad_offset = like(offset);
      grad_state = like(state);
      if (wants_gain_grad) grad_gain = like(gain);
      return;
    }
    out = like(x);
    if (returns_state) final_state = per_channel();
    if (form == Form::kForward) factor = per_channel();
  }
};

void run_forward(const GainCall& call) {
  const at::Tensor x = call.x.to(state_dtype_for(call.x));
  const at::Tensor factor = call.gain.defined() ? call.gain.pow(call.power) : x.new_ones({});
  const at::Tensor start = call.state.defined() ? call.state : x.new_zeros({1, 1});
  const at::Tensor added = call.offset.defined() ? x * factor + call.offset : x * factor;
  call.out.copy_(start.unsqueeze(1) + added.cumsum(1));
  const at::Tensor& end = call.form == Form::kStep ? call.state : call.final_state;
  // As a kernel does, this writes without touching the state's version.
  if (end.defined()) end.variable_data().copy_(start + added.sum(1));
  if (call.factor.defined()) call.factor.copy_(factor);
}

void run_backward(const GainCall& call) {
  const at::Tensor grad_out = call.grad_out.to(call.factor.dtype());
  const at::Tensor grad_end =
      call.grad_final_state.defined() ? call.grad_final_state : grad_out.new_zeros({1, 1});
  const at::Tensor grad_added = grad_out.flip(1).cumsum(1).flip(1) + grad_end.unsqueeze(1);
  call.grad_x.copy_(grad_added * call.factor.unsqueeze(1));
  if (call.grad_offset.defined()) call.grad_offset.copy_(grad_added);
  if (call.grad_state.defined()) call.grad_state.copy_(grad_out.sum(1) + grad_end);
  if (call.grad_gain.defined()) {
    const at::Tensor slope = call.gain.pow(call.power - 1) * call.power;
    call.grad_gain.copy_((grad_added * call.x).sum(0).sum(0) * slope);
  }
}

const Library kGain("linattn_test", [](Library& library) {
  using C = GainCall;
  using enum Autocast;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"gain", "gain_with_state", "gain_step", "_gain_forward", "_gain_backward"},
    .make_call = make_call<C>,
    .arguments = {
      {.name = "x", .member = &C::x, .gradient = &C::grad_x, .autocast = kLower},
      {.name = "offset", .member = &C::offset, .default_value = "None",
       .gradient = &C::grad_offset, .autocast = kLowerOrFloat32},
      {.name = "state", .member = &C::state, .is_state = true, .gradient = &C::grad_state},
      {.name = "gain", .member = &C::gain, .default_value = "None", .gradient = &C::grad_gain,
       .wanted = {"wants_gain_grad", &C::wants_gain_grad}, .batch_rank = kNoBatch},
      {.name = "power", .member = &C::power, .default_value = "2", .only_in = {Form::kPlain}},
    },
    .results = {
      {.name = "out", .kind = kOutput, .member = &C::out, .gradient = &C::grad_out},
      {.name = "state", .kind = kState, .member = &C::final_state,
       .gradient = &C::grad_final_state},
      {.name = "factor", .kind = kPrivate, .member = &C::factor, .saved = true},
    },
  });
  // clang-format on
  library.define({&op});
  library.implement(op, c10::DispatchKey::CPU, [](Call& call) {
    (call.form == Form::kBackward ? run_backward : run_forward)(static_cast<GainCall&>(call));
  });
});

}  // namespace
}  // namespace linattn::ops
