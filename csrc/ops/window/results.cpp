#include <ATen/ops/empty.h>

#include "ops/views.h"
#include "ops/window/call.h"

namespace linattn::ops::window {
namespace {

void allocate_gradients(WindowCall& call) {
  const auto like_tokens = [](const at::Tensor& x) {
    return x.defined() ? empty_in_order_of(x, x.sym_sizes()) : at::Tensor();
  };
  call.grad_query = like_tokens(call.query);
  call.grad_key = like_tokens(call.key);
  call.grad_value = like_tokens(call.value);
  call.grad_query_features = like_tokens(call.query_features);
  call.grad_key_features = like_tokens(call.key_features);
  call.grad_kv = empty_like_given(call.kv);
  call.grad_z = empty_like_given(call.z);
  call.grad_state_key = empty_like_given(call.state_key);
  call.grad_state_value = empty_like_given(call.state_value);
  call.grad_state_key_features = empty_like_given(call.state_key_features);
  call.grad_head_log_weights = empty_like_given(call.head_log_weights);
}

}  // namespace

void WindowCall::allocate_results() {
  if (form == Form::kBackward) return allocate_gradients(*this);
  out = empty_in_dtype_of(query, checked.out);
  if (returns_state) {
    final_kv = empty_in_state_dtype(query, checked.kv);
    final_z = empty_in_state_dtype(query, checked.z());
    final_key = empty_in_state_dtype(query, checked.state_key);
    final_value = empty_in_state_dtype(query, checked.state_value);
    final_length = at::empty_symint(checked.length(), query.options().dtype(at::kLong));
  }
  if (form != Form::kForward) return;
  near = empty_in_dtype_of(query, checked.out);
  if (feature_map) far = empty_in_dtype_of(query, checked.out);
  mixes = empty_in_state_dtype(query, checked.per_token(4));
}

}  // namespace linattn::ops::window
