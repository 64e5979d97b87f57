#include "ops/check.h"

#include "ops/norm/call.h"

namespace linattn::ops::norm {
namespace {

void check_options(const NormCall& call, const c10::SymInt& channels) {
  LINATTN_REQUIRE(call.activation == "silu" || call.activation == "sigmoid",
                  "activation must be 'silu' or 'sigmoid', got '", call.activation, "'");
  LINATTN_REQUIRE(call.eps >= 0, "eps must not be negative, got ", call.eps);
  if (!call.group_size) return;
  const std::int64_t size = *call.group_size;
  LINATTN_REQUIRE(size > 0, "group_size must be positive, got ", size);
  LINATTN_REQUIRE(holds((channels % size).sym_eq(0)), "group_size must divide ", channels,
                  " channels, got ", size);
}

}  // namespace

void NormCall::check() {
  kernel_dtype("x", x);
  LINATTN_REQUIRE(x.dim() > 0, "x must have shape [..., C], got []");
  const auto sizes = x.sym_sizes();
  check_options(*this, sizes.back());
  if (gate.defined()) {
    kernel_dtype("gate", gate);
    check_shape("gate", gate, "[..., C]", sizes);
  }
  if (weight.defined()) {
    kernel_dtype("weight", weight);
    check_shape("weight", weight, "[C]", sizes.back());
  }
  if (form != Form::kBackward) return;
  check_dtype("grad_out", grad_out, x.scalar_type());
  check_shape("grad_out", grad_out, "[..., C]", sizes);
}

}  // namespace linattn::ops::norm
