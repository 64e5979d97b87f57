#include <ATen/ops/empty.h>

#include "ops/attention/call.h"
#include "ops/views.h"

namespace linattn::ops::attention {

void AttentionCall::allocate_results() {
  if (form != Form::kBackward) {
    out = empty_in_order_of(query, checked.out);
    if (returns_state) {
      final_kv = empty_in_state_dtype(query, checked.kv);
      final_z = empty_in_state_dtype(query, checked.z);
    }
    if (form == Form::kForward)
      saved = at::empty_symint(checked.saved, query.options().dtype(saved_dtype(*this)));
    return;
  }
  grad_query = empty_in_order_of(query, query.sym_sizes());
  grad_key = empty_in_order_of(key, key.sym_sizes());
  grad_value = empty_in_order_of(value, value.sym_sizes());
  if (kv.defined()) {
    grad_kv = empty_in_state_dtype(query, checked.kv);
    grad_z = empty_in_state_dtype(query, checked.z);
  }
  if (wants_decay_grad) grad_log_decay = empty_like_given(log_decay);
  grad_beta = empty_like_given(beta);
}

}  // namespace linattn::ops::attention
