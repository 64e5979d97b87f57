#include "ops/norm/call.h"
#include "ops/views.h"

namespace linattn::ops::norm {

void NormCall::allocate_results() {
  if (form != Form::kBackward) {
    out = empty_like_given(x);
    return;
  }
  grad_x = empty_like_given(x);
  grad_gate = empty_like_given(gate);
  grad_weight = empty_like_given(weight);
}

}  // namespace linattn::ops::norm
