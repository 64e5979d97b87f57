#include "ops/check.h"

#include "ops/scan/call.h"

namespace linattn::ops::scan {
namespace {

// Any of the four dtypes. An undefined tensor passes.
void check_operand(const char* name, const at::Tensor& tensor, const char* layout,
                   c10::SymIntArrayRef sizes) {
  if (!tensor.defined()) return;
  kernel_dtype(name, tensor);
  check_shape(name, tensor, layout, sizes);
}

bool is_float64(const at::Tensor& tensor) { return tensor.scalar_type() == at::kDouble; }

// These check a recurrence's own operands. They append the sizes of a state after its first, and
// say whether it is float64.

bool check_gated(ScanCall& call) {
  check_operand("g", call.gate, "[B, T, C]", call.x.sym_sizes());
  call.state_shape.push_back(call.x.sym_size(2));
  return is_float64(call.x);
}

bool check_rwkv4(ScanCall& call) {
  const c10::SymInt channels = call.x.sym_size(2);
  check_operand("k", call.gate, "[B, T, C]", call.x.sym_sizes());
  check_operand("w", call.rate, "[C]", {channels});
  check_operand("u", call.bias, "[C]", {channels});
  call.state_shape.append({3, channels});
  return is_float64(call.x) || is_float64(call.gate);
}

bool check_selective(ScanCall& call) {
  const auto sizes = call.x.sym_sizes();
  const c10::SymInt& channels = sizes[2];
  check_operand("dt", call.gate, "[B, T, C]", sizes);
  check_operand("z", call.z, "[B, T, C]", sizes);
  check_operand("D", call.skip, "[C]", {channels});
  check_operand("dt_bias", call.bias, "[C]", {channels});
  check_rank("A", call.rate, "[C, S]", 2);
  const c10::SymInt planes = call.rate.sym_size(1);
  check_operand("A", call.rate, "[C, S]", {channels, planes});
  LINATTN_REQUIRE(holds(planes.sym_ge(1)), "A's last size must be at least 1, got ", planes);
  check_rank("B", call.B, "[B, T, groups, S]", 4);
  const c10::SymInt groups = call.B.sym_size(2);
  check_operand("B", call.B, "[B, T, groups, S]", {sizes[0], sizes[1], groups, planes});
  check_operand("C", call.C, "[B, T, groups, S]", call.B.sym_sizes());
  LINATTN_REQUIRE(holds(groups.sym_ge(1)) && holds((channels % groups).sym_eq(0)),
                  "B's groups must divide x's ", channels, " channels, got ", groups);
  const double dt_max = call.dt_max.value_or(StepSize{}.high);
  LINATTN_REQUIRE(call.dt_min <= dt_max, "dt's limits must be in order, got ", call.dt_min, " and ",
                  dt_max);
  call.state_shape.append({channels, planes});
  return is_float64(call.x) || is_float64(call.B) || is_float64(call.C);
}

struct Recurrence {
  const char* values;
  const char* state_layout;
  bool (*check)(ScanCall& call);
};

// In the order of Kind.
constexpr Recurrence kRecurrences[] = {{"x", "[N, C]", check_gated},
                                       {"x", "[N, C, S]", check_selective},
                                       {"v", "[N, 3, C]", check_rwkv4}};

}  // namespace

void ScanCall::check() {
  const Recurrence& recurrence = kRecurrences[static_cast<int>(kind)];
  kernel_dtype(recurrence.values, x);
  check_rank(recurrence.values, x, "[B, T, C]", 3);
  const auto sizes = x.sym_sizes();
  check_key_padding_mask(key_padding_mask, sizes[0], sizes[1]);
  state_shape = {check_sequences(sizes[0], state)};
  state_dtype = recurrence.check(*this) ? at::kDouble : at::kFloat;
  check_operand("state", state, recurrence.state_layout, state_shape);
  if (form == Form::kStep) check_pool_dtype("state", state, state_dtype);
  if (form != Form::kBackward) return;
  check_operand("grad_out", grad_out, "[B, T, C]", sizes);
  check_operand("grad_final_state", grad_final_state, recurrence.state_layout, state_shape);
  if (grad_final_state.defined())
    check_operand("final_state", final_state, recurrence.state_layout, state_shape);
}

}  // namespace linattn::ops::scan
