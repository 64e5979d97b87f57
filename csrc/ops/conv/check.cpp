#include "ops/check.h"

#include "ops/conv/call.h"

namespace linattn::ops::conv {
namespace {

void check_parameters(const ConvCall& call) {
  const c10::SymInt channels = call.x.sym_size(2);
  check_gate_dtype("weight", call.weight, call.x);
  check_rank("weight", call.weight, "[C, W]", 2);
  const c10::SymInt taps = call.weight.sym_size(1);
  check_shape("weight", call.weight, "[C, W]", {channels, taps});
  LINATTN_REQUIRE(holds(taps.sym_ge(1)), "weight's last size must be at least 1, got ", taps);
  if (!call.bias.defined()) return;
  check_gate_dtype("bias", call.bias, call.x);
  check_shape("bias", call.bias, "[C]", {channels});
}

// For the state, and for the final state's gradient. Either may be float32 beside half precision,
// as a state that was made outside autocast is. A step's may also be in half precision.
void check_state(const ConvCall& call, const char* name, const at::Tensor& state) {
  if (!state.defined()) return;
  call.form == Form::kStep ? check_pool_dtype(name, state, state_dtype_for(call.x))
                           : check_gate_dtype(name, state, call.x);
  check_shape(name, state, call.keeps_oldest ? "[N, C, W]" : "[N, C, W - 1]", call.state_shape);
}

}  // namespace

void ConvCall::check() {
  dtype = kernel_dtype("x", x);
  LINATTN_REQUIRE(!activation || *activation == "silu", "activation must be None or 'silu', got '",
                  activation.value_or(""), "'");
  check_rank("x", x, "[B, T, C]", 3);
  const auto sizes = x.sym_sizes();
  check_parameters(*this);
  check_key_padding_mask(key_padding_mask, sizes[0], sizes[1]);
  const c10::SymInt rows = check_sequences(sizes[0], state);
  state_shape = {rows, sizes[2], weight.sym_size(1) - (keeps_oldest ? 0 : 1)};
  check_state(*this, "state", state);
  if (form != Form::kBackward) return;
  check_dtype("grad_out", grad_out, x.scalar_type());
  check_shape("grad_out", grad_out, "[B, T, C]", sizes);
  check_state(*this, "grad_state", grad_final_state);
}

}  // namespace linattn::ops::conv
