// The pieces of an operator's own check. Sizes are symbolic under torch.compile.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "base/dtype.h"

#define LINATTN_REQUIRE(condition, ...) TORCH_CHECK_VALUE(condition, "linattn: ", __VA_ARGS__)
#define LINATTN_REQUIRE_TYPE(condition, ...) TORCH_CHECK_TYPE(condition, "linattn: ", __VA_ARGS__)

namespace linattn::ops {

// On a size that depends on data this becomes an assertion in the compiled graph.
inline bool holds(const c10::SymBool& condition, const char* file = __builtin_FILE(),
                  int line = __builtin_LINE()) {
  return condition.is_heap_allocated() ? condition.expect_true(file, line)
                                       : condition.as_bool_unchecked();
}

// "float32", as users write it, rather than "Float".
std::string dtype_name(at::ScalarType dtype);

// Refuses all but the four floating dtypes that kernels take.
DType kernel_dtype(const char* name, const at::Tensor& tensor);

// The dtype of states and sums for these tokens.
inline at::ScalarType state_dtype_for(const at::Tensor& tokens) {
  return tokens.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType expected);

// A gate or a weight has the tokens' dtype or the state's.
void check_gate_dtype(const char* name, const at::Tensor& gate, const at::Tensor& tokens);

bool has_shape(const at::Tensor& tensor, c10::SymIntArrayRef expected);

// `layout` names the sizes for the message, as in "[B, T]".
void check_rank(const char* name, const at::Tensor& tensor, const char* layout, int rank);
void check_shape(const char* name, const at::Tensor& tensor, const char* layout,
                 c10::SymIntArrayRef expected);

// `mask` may be undefined.
void check_key_padding_mask(const at::Tensor& mask, const c10::SymInt& batch,
                            const c10::SymInt& length);

// A storage can be resized from under its tensor, as sharded training does.
void check_storage(const char* name, const at::Tensor& tensor);

}  // namespace linattn::ops
