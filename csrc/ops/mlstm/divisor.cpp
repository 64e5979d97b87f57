// The operator mlstm_divisor: max(|denominator|, exp(-m)) + eps, in one launch each way.
#include "linattn/weighted.h"
#include "ops/check.h"
#include "ops/dispatch.h"
#include "ops/mlstm/adapter.h"
#include "ops/mlstm/operator.h"
#include "ops/signature.h"
#include "ops/views.h"

namespace linattn::ops::mlstm {
namespace {

// Tensors that the call does not have are undefined.
struct DivisorCall final : Call {
  at::Tensor denominator, m;
  double eps = 0;
  at::Tensor divisor;
  at::Tensor grad_divisor;
  at::Tensor grad_denominator, grad_m;

  void check() override {
    kernel_dtype("denominator", denominator);
    check_rank("denominator", denominator, "[B, T, H]", 3);
    check_sums("m", m);
    if (form == Form::kBackward) check_sums("grad_out", grad_divisor);
  }

  void allocate_results() override {
    if (form == Form::kBackward) {
      grad_denominator = empty_like_given(denominator);
      grad_m = empty_gates(denominator);
    } else {
      divisor = empty_gates(denominator);
    }
  }

 private:
  void check_sums(const char* name, const at::Tensor& x) const {
    check_dtype(name, x, state_dtype_for(denominator));
    check_shape(name, x, "[B, T, H]", denominator.sym_sizes());
  }
};

}  // namespace

Operator& divisor_operator() {
  using C = DivisorCall;
  // clang-format off
  static Operator op({
    .names = {"mlstm_divisor", nullptr, nullptr, "_mlstm_divisor_forward",
              "_mlstm_divisor_backward"},
    .make_call = make_call<C>,
    .arguments = {
      {.name = "denominator", .member = &C::denominator, .gradient = &C::grad_denominator},
      {.name = "m", .member = &C::m, .gradient = &C::grad_m},
      {.name = "eps", .member = &C::eps, .default_value = "1e-06"},
    },
    .results = {
      {.name = "out", .kind = Result::Kind::kOutput, .member = &C::divisor,
       .gradient = &C::grad_divisor},
    },
  });
  // clang-format on
  return op;
}

DivisorProblem divisor_problem(const Call& any_call) {
  const auto& call = static_cast<const DivisorCall&>(any_call);
  return {.dtype = kernel_dtype("m", call.m),
          .batch = call.m.size(0),
          .length = call.m.size(1),
          .heads = c10::checked_convert<int>(call.m.size(2), "a number of heads"),
          .eps = call.eps,
          .backward = call.form == Form::kBackward,
          .denominator = input_planes(call.denominator),
          .m = input_planes(call.m),
          .divisor = written_planes(call.divisor),
          .grad = {.divisor = input_planes(call.grad_divisor),
                   .denominator = written_planes(call.grad_denominator),
                   .m = written_planes(call.grad_m)}};
}

}  // namespace linattn::ops::mlstm

namespace linattn {

at::Tensor mlstm_divisor(const at::Tensor& denominator, const at::Tensor& m, double eps) {
  ops::mlstm::DivisorCall call;
  call.denominator = denominator;
  call.m = m;
  call.eps = eps;
  ops::dispatch_public(ops::mlstm::divisor_operator()[ops::Form::kPlain], call);
  return call.divisor;
}

}  // namespace linattn
