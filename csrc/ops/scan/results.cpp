#include <ATen/ops/empty.h>

#include "ops/scan/call.h"
#include "ops/views.h"

namespace linattn::ops::scan {

void ScanCall::allocate_results() {
  if (form != Form::kBackward) {
    out = empty_like_given(x);
    if (returns_state) final_state = at::empty_symint(state_shape, x.options().dtype(state_dtype));
    return;
  }
  grad_x = empty_like_given(x);
  grad_gate = empty_like_given(gate);
  grad_z = empty_like_given(z);
  grad_B = empty_like_given(B);
  grad_C = empty_like_given(C);
  grad_rate = empty_like_given(rate);
  grad_bias = empty_like_given(bias);
  grad_skip = empty_like_given(skip);
  grad_state = empty_like_given(state);
}

}  // namespace linattn::ops::scan
