#include "ops/linear.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/stack.h>

#include "cpu/linear/backend.h"
#include "ops/check.h"
#include "ops/devices.h"

namespace linattn::ops {
namespace {

void check_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  LINATTN_REQUIRE_TYPE(x.scalar_type() != at::kDouble, "x must not be float64");
  check_dtype("weight", weight, x.scalar_type());
  LINATTN_REQUIRE(weight.dim() == 2 && weight.numel() > 0 && weight.is_contiguous(),
                  "weight must be a contiguous matrix with elements, got shape ", weight.sizes());
  LINATTN_REQUIRE(x.dim() > 0 && x.size(-1) == weight.size(1), "x must have shape [..., ",
                  weight.size(1), "], got ", x.sizes());
  check_storage("x", x);
  check_storage("weight", weight);
  if (!bias.defined()) return;
  check_dtype("bias", bias, x.scalar_type());
  check_shape("bias", bias, "[outputs]", {weight.size(0)});
  check_storage("bias", bias);
}

at::Tensor streamed_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const DType dtype = kernel_dtype("x", x);
  check_linear(x, weight, bias);
  at::DimVector sizes(x.sizes());
  sizes.back() = weight.size(0);
  at::Tensor out = at::detail::empty_cpu(sizes, x.scalar_type());
  if (out.numel() == 0) return out;
  const at::Tensor dense_x = x.contiguous();
  const at::Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  cpu::linear::multiply({.dtype = dtype,
                         .rows = x.numel() / weight.size(1),
                         .inputs = weight.size(1),
                         .outputs = weight.size(0),
                         .x = dense_x.const_data_ptr(),
                         .weight = weight.const_data_ptr(),
                         .bias = bias.defined() ? dense_bias.const_data_ptr() : nullptr,
                         .out = out.mutable_data_ptr()},
                        torch_threads());
  return out;
}

}  // namespace

void define_streamed_linear(Library& library) {
  library.define_on_cpu(
      "_streamed_linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
      [](torch::jit::Stack& stack) {
        const auto given = torch::jit::last(stack, 3);
        const at::Tensor bias = given[2].isNone() ? at::Tensor() : given[2].toTensor();
        at::Tensor out = streamed_linear(given[0].toTensor(), given[1].toTensor(), bias);
        torch::jit::drop(stack, 3);
        stack.emplace_back(std::move(out));
      });
}

}  // namespace linattn::ops
