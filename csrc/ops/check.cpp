#include "ops/check.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

namespace linattn::ops {

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

DType kernel_dtype(const char* name, const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  if (dtype == at::kFloat) return DType::kFloat32;
  if (dtype == at::kDouble) return DType::kFloat64;
  if (dtype == at::kBFloat16) return DType::kBFloat16;
  LINATTN_REQUIRE_TYPE(dtype == at::kHalf, name,
                       " must be float32, bfloat16, float16 or float64, got ", dtype_name(dtype));
  return DType::kFloat16;
}

void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType expected) {
  LINATTN_REQUIRE_TYPE(tensor.scalar_type() == expected, name, " must be ", dtype_name(expected),
                       ", got ", dtype_name(tensor.scalar_type()));
}

void check_gate_dtype(const char* name, const at::Tensor& gate, const at::Tensor& tokens) {
  const at::ScalarType dtype = tokens.scalar_type();
  const at::ScalarType state_dtype = state_dtype_for(tokens);
  LINATTN_REQUIRE_TYPE(gate.scalar_type() == dtype || gate.scalar_type() == state_dtype, name,
                       " must be ", dtype_name(dtype), dtype == state_dtype ? "" : " or float32",
                       ", got ", dtype_name(gate.scalar_type()));
}

void check_rank(const char* name, const at::Tensor& tensor, const char* layout, int rank) {
  LINATTN_REQUIRE(tensor.dim() == rank, name, " must have ", rank, " dimensions, ", layout,
                  ", got shape ", tensor.sym_sizes());
}

bool has_shape(const at::Tensor& tensor, c10::SymIntArrayRef expected) {
  const auto sizes = tensor.sym_sizes();
  const auto same = [](const c10::SymInt& a, const c10::SymInt& b) {
    if (a.is_heap_allocated() || b.is_heap_allocated()) return holds(a.sym_eq(b));
    return a.as_int_unchecked() == b.as_int_unchecked();
  };
  return std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(), same);
}

void check_shape(const char* name, const at::Tensor& tensor, const char* layout,
                 c10::SymIntArrayRef expected) {
  LINATTN_REQUIRE(has_shape(tensor, expected), name, " must have shape ", layout, " = ", expected,
                  ", got ", tensor.sym_sizes());
}

void check_key_padding_mask(const at::Tensor& mask, const c10::SymInt& batch,
                            const c10::SymInt& length) {
  if (!mask.defined()) return;
  check_dtype("key_padding_mask (True = ignore)", mask, at::kBool);
  check_shape("key_padding_mask", mask, "[B, T]", {batch, length});
}

void check_storage(const char* name, const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const std::size_t needed =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  LINATTN_REQUIRE(tensor.storage().nbytes() >= needed, name, " needs ", needed,
                  " bytes of storage, got ", tensor.storage().nbytes(), "; has it been freed?");
}

}  // namespace linattn::ops
