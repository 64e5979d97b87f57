// The operator mlstm_gates, which turns the logits i and f into the stabiliser m, the log decay g
// and the weight of each write. Its state is the last m. mlstm/gates.h has the equations.
#include <ATen/ops/empty_strided.h>

#include "linattn/weighted.h"
#include "ops/aliases.h"
#include "ops/check.h"
#include "ops/indices.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"
#include "ops/public_call.h"
#include "ops/serving.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops::mlstm {
namespace {

// Tensors that the call does not have are undefined.
struct GatesCall final : RecurrentCall {
  at::Tensor i, f, state, key_padding_mask;
  at::Tensor m, g, weight, final_state;
  at::Tensor grad_m, grad_g, grad_weight, grad_final_state;
  at::Tensor grad_i, grad_f, grad_state;

  c10::SymInt rows;  // of the state, as the check has found

  void check() override;
  void allocate_results() override;
};

void GatesCall::check() {
  kernel_dtype("i", i);
  kernel_dtype("f", f);
  check_rank("i", i, "[B, T, H]", 3);
  const auto sizes = i.sym_sizes();
  check_shape("f", f, "[B, T, H]", sizes);
  LINATTN_REQUIRE_TYPE(state_dtype_for(f) == state_dtype_for(i),
                       "i and f must both be float64 or neither, got ", dtype_name(i.scalar_type()),
                       " and ", dtype_name(f.scalar_type()));
  check_key_padding_mask(key_padding_mask, sizes[0], sizes[1]);
  rows = check_sequences(sizes[0], state);
  const auto check_sums = [&](const char* name, const at::Tensor& x, const char* layout,
                              c10::SymIntArrayRef expected) {
    if (!x.defined()) return;
    check_dtype(name, x, state_dtype_for(i));
    check_shape(name, x, layout, expected);
  };
  check_sums("state.m", state, "[N, H]", {rows, sizes[2]});
  if (form != Form::kBackward) return;
  check_sums("m", m, "[B, T, H]", sizes);
  check_sums("grad_m", grad_m, "[B, T, H]", sizes);
  check_sums("grad_g", grad_g, "[B, T, H]", sizes);
  check_sums("grad_weight", grad_weight, "[B, T, H]", sizes);
  check_sums("grad_final_state", grad_final_state, "[N, H]", {rows, sizes[2]});
}

void GatesCall::allocate_results() {
  if (form == Form::kBackward) {
    grad_i = empty_like_given(i);
    grad_f = empty_like_given(f);
    grad_state = empty_like_given(state);
    return;
  }
  for (at::Tensor* result : {&m, &g, &weight}) *result = empty_gates(i);
  if (returns_state) final_state = empty_in_state_dtype(i, {rows, i.sym_size(2)});
}

std::tuple<MlstmGates, at::Tensor> call_gates(Form form, const at::Tensor& i, const at::Tensor& f,
                                              const at::Tensor& state,
                                              const MlstmGatesOptions& options) {
  GatesCall call;
  call.i = i;
  call.f = f;
  call.state = state;
  call.key_padding_mask = options.key_padding_mask;
  dispatch_recurrent(gates_operator()[form], call, options);
  return {{call.m, call.g, call.weight}, call.final_state};
}

}  // namespace

at::Tensor empty_gates(const at::Tensor& x) {
  const auto sizes = x.sym_sizes();
  const c10::SymInt length = sizes[1].max(1);
  return at::empty_strided_symint(sizes, {length * sizes[2], 1, length},
                                  x.options().dtype(state_dtype_for(x)));
}

Operator& gates_operator() {
  using C = GatesCall;
  using enum Result::Kind;
  // clang-format off
  static Operator op({
    .names = {"mlstm_gates", "mlstm_gates_with_state", "mlstm_gates_step", "_mlstm_gates_forward",
              "_mlstm_gates_backward"},
    .make_call = make_call<C>,
    .arguments = with_serving({
      {.name = "i", .member = &C::i, .gradient = &C::grad_i},
      {.name = "f", .member = &C::f, .gradient = &C::grad_f},
      {.name = "state", .member = &C::state, .is_state = true, .gradient = &C::grad_state},
      {.name = "key_padding_mask", .member = &C::key_padding_mask, .default_value = "None"},
      {.name = "cu_seqlens", .member = &C::cu_seqlens, .default_value = "None",
       .batch_rank = kNoBatch},
      {.name = "slots", .member = &C::slots, .default_value = "None", .only_in = {Form::kStep}},
    }),
    // A step with `accepted` empties its first result, and attention's step then needs the others.
    .results = {
      {.name = "m", .kind = kOutput, .member = &C::m, .gradient = &C::grad_m, .saved = true},
      {.name = "g", .kind = kOutput, .member = &C::g, .gradient = &C::grad_g},
      {.name = "weight", .kind = kOutput, .member = &C::weight, .gradient = &C::grad_weight},
      {.name = "final_state", .kind = kState, .member = &C::final_state,
       .gradient = &C::grad_final_state},
    },
  });
  // clang-format on
  return op;
}

GatesProblem gates_problem(const Call& any_call) {
  const auto& call = static_cast<const GatesCall&>(any_call);
  GatesProblem problem;
  problem.dtype = state_dtype(kernel_dtype("i", call.i));
  problem.heads = c10::checked_convert<int>(call.i.size(2), "a number of heads");
  problem.sequences = sequences_of(call);
  problem.mask = view_mask(call.key_padding_mask);
  problem.pool = pool_of(call);
  problem.backward = call.form == Form::kBackward;
  problem.i = input_planes(call.i);
  problem.f = input_planes(call.f);
  if (problem.backward) {
    problem.m = input_planes(call.m);
    problem.grad = {.m = input_planes(call.grad_m),
                    .g = input_planes(call.grad_g),
                    .weight = input_planes(call.grad_weight),
                    .final = input_planes(unsqueezed(call.grad_final_state, 2)),
                    .i = written_planes(call.grad_i),
                    .f = written_planes(call.grad_f),
                    .initial = written_planes(unsqueezed(call.grad_state, 2))};
    return problem;
  }
  problem.m = written_planes(call.m);
  problem.g = written_planes(call.g);
  problem.weight = written_planes(call.weight);
  const bool is_step = call.form == Form::kStep;
  problem.final = written_planes(unsqueezed(is_step ? call.state : call.final_state, 2));
  problem.initial = is_step ? problem.final : input_planes(unsqueezed(call.state, 2));
  return problem;
}

}  // namespace linattn::ops::mlstm

namespace linattn {

using ops::mlstm::call_gates;

MlstmGates mlstm_gates(const at::Tensor& i, const at::Tensor& f, const MlstmGatesOptions& options) {
  return std::get<0>(call_gates(ops::Form::kPlain, i, f, {}, options));
}

std::tuple<MlstmGates, at::Tensor> mlstm_gates_with_state(const at::Tensor& i, const at::Tensor& f,
                                                          const at::Tensor& state,
                                                          const MlstmGatesOptions& options) {
  return call_gates(ops::Form::kWithState, i, f, state, options);
}

MlstmGates mlstm_gates_step(const at::Tensor& i, const at::Tensor& f, const at::Tensor& state,
                            const MlstmGatesOptions& options) {
  return std::get<0>(call_gates(ops::Form::kStep, i, f, state, options));
}

}  // namespace linattn
