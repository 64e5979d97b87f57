#include "ops/conv/call.h"
#include "ops/views.h"

namespace linattn::ops::conv {

void ConvCall::allocate_results() {
  if (form != Form::kBackward) {
    out = empty_like_given(x);
    if (returns_state) final_state = empty_in_dtype_of(x, state_shape);
    return;
  }
  grad_x = empty_like_given(x);
  grad_weight = empty_like_given(weight);
  grad_bias = empty_like_given(bias);
  grad_state = empty_like_given(state);
}

}  // namespace linattn::ops::conv
