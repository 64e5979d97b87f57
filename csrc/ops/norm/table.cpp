#include "ops/norm/call.h"
#include "ops/norm/operator.h"
#include "ops/signature.h"

namespace linattn::ops::norm {

Operator& get_operator() {
  using C = NormCall;
  // clang-format off
  static Operator op({
    .names = {"gated_rms_norm", nullptr, nullptr, "_gated_rms_norm_forward",
              "_gated_rms_norm_backward"},
    .make_call = make_call<C>,
    .arguments = {
      {.name = "x", .member = &C::x, .gradient = &C::grad_x, .batch_rank = 2},
      {.name = "gate", .member = &C::gate, .default_value = "None", .gradient = &C::grad_gate},
      {.name = "weight", .member = &C::weight, .default_value = "None",
       .gradient = &C::grad_weight, .batch_rank = kNoBatch},
      {.name = "eps", .member = &C::eps, .default_value = "1e-06"},
      {.name = "group_size", .member = &C::group_size, .default_value = "None"},
      {.name = "activation", .member = &C::activation, .default_value = "\"silu\""},
      {.name = "gate_first", .member = &C::gate_first, .default_value = "False"},
    },
    .results = {
      {.name = "out", .kind = Result::Kind::kOutput, .member = &C::out, .gradient = &C::grad_out},
    },
  });
  // clang-format on
  return op;
}

}  // namespace linattn::ops::norm
