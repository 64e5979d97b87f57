// The operator mlstm_output: numerator / (max(|denominator|, exp(-m)) + eps). The denominator is
// the first column of its tensor, so that attention's result and its gradient need no copy.
#include <ATen/core/stack.h>

#include "cpu/mlstm/backend.h"
#include "ops/check.h"
#include "ops/library.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops::mlstm {
namespace {

// Tensors that the call does not have are undefined.
struct OutputCall final : Call {
  at::Tensor numerator, denominator, m;
  double eps = 0;
  at::Tensor out;
  at::Tensor grad_out;
  at::Tensor grad_numerator, grad_denominator, grad_m;

  void check() override;
  void allocate_results() override;
};

void OutputCall::check() {
  kernel_dtype("numerator", numerator);
  check_rank("numerator", numerator, "[B, T, H, V]", 4);
  const auto sizes = numerator.sym_sizes();
  check_dtype("denominator", denominator, numerator.scalar_type());
  check_rank("denominator", denominator, "[B, T, H, columns]", 4);
  check_shape("denominator", denominator, "[B, T, H, columns]",
              {sizes[0], sizes[1], sizes[2], denominator.sym_size(3).max(1)});
  check_dtype("m", m, state_dtype_for(numerator));
  check_shape("m", m, "[B, T, H]", sizes.slice(0, 3));
  if (form != Form::kBackward) return;
  check_dtype("grad_out", grad_out, numerator.scalar_type());
  check_shape("grad_out", grad_out, "[B, T, H, V]", sizes);
}

void OutputCall::allocate_results() {
  if (form != Form::kBackward) {
    out = empty_in_order_of(numerator, numerator.sym_sizes());
    return;
  }
  grad_numerator = empty_in_order_of(numerator, numerator.sym_sizes());
  grad_denominator = empty_in_order_of(numerator, denominator.sym_sizes());
  grad_m = empty_like_given(m);
}

}  // namespace

Operator& output_operator() {
  using C = OutputCall;
  // clang-format off
  static Operator op({
    .names = {"mlstm_output", nullptr, nullptr, "_mlstm_output_forward", "_mlstm_output_backward"},
    .make_call = make_call<C>,
    .arguments = {
      {.name = "numerator", .member = &C::numerator, .gradient = &C::grad_numerator},
      {.name = "denominator", .member = &C::denominator, .gradient = &C::grad_denominator},
      {.name = "m", .member = &C::m, .gradient = &C::grad_m},
      {.name = "eps", .member = &C::eps, .default_value = "1e-06"},
    },
    .results = {
      {.name = "out", .kind = Result::Kind::kOutput, .member = &C::out, .gradient = &C::grad_out},
    },
  });
  // clang-format on
  return op;
}

void with_output_problem(const Call& any_call,
                         const std::function<void(const OutputProblem&)>& run) {
  const auto& call = static_cast<const OutputCall&>(any_call);
  const at::Tensor numerator = with_adjacent_columns(call.numerator);
  const int inner = numerator.stride(1) < numerator.stride(2) ? 1 : 2;
  const int outer = 3 - inner;
  const auto view = [&](const at::Tensor& x, const void* data) {
    const std::int64_t size = x.element_size();
    return Planes{static_cast<std::byte*>(const_cast<void*>(data)), x.stride(0) * size,
                  x.stride(outer) * size, x.stride(inner) * size, kernel_dtype("a tensor", x)};
  };
  const auto input = [&](const at::Tensor& x) { return view(x, x.const_data_ptr()); };
  const auto result = [&](const at::Tensor& x) {
    ask_for_huge_pages(x);
    return view(x, x.mutable_data_ptr());
  };

  OutputProblem problem;
  problem.batch = numerator.size(0);
  problem.outer = numerator.size(outer);
  problem.inner = c10::checked_convert<int>(numerator.size(inner), "a number of tokens or heads");
  problem.width = c10::checked_convert<int>(numerator.size(3), "a head size");
  problem.denominator_width = c10::checked_convert<int>(call.denominator.size(3), "a head size");
  problem.eps = call.eps;
  problem.backward = call.form == Form::kBackward;
  problem.numerator = input(numerator);
  problem.denominator = input(call.denominator);
  problem.m = input(call.m);
  if (!problem.backward) {
    problem.out = result(call.out);
    return run(problem);
  }
  const at::Tensor grad_out = with_adjacent_columns(call.grad_out);
  problem.grad = {.out = input(grad_out),
                  .numerator = result(call.grad_numerator),
                  .denominator = result(call.grad_denominator),
                  .m = result(call.grad_m)};
  run(problem);
}

void define_output_in_place(Library& library) {
  library.define_on_cpu(
      "_mlstm_output_", "(Tensor(a!) numerator, Tensor denominator, Tensor m, float eps) -> ()",
      [](torch::jit::Stack& stack) {
        OutputCall call;
        torch::jit::pop(stack, call.numerator, call.denominator, call.m, call.eps);
        call.check();
        for (const at::Tensor* x : {&call.numerator, &call.denominator, &call.m})
          check_storage("each tensor", *x);
        call.out = call.numerator;
        LINATTN_REQUIRE(call.out.is_non_overlapping_and_dense() &&
                            with_adjacent_columns(call.out).is_same(call.out),
                        "numerator must be dense with adjacent columns, got strides ",
                        call.out.strides());
        if (call.out.numel() == 0) return;
        with_output_problem(
            call, [](const OutputProblem& problem) { cpu::mlstm::run(problem, torch_threads()); });
      });
}

}  // namespace linattn::ops::mlstm
