#include "ops/conv/call.h"
#include "ops/views.h"

namespace linattn::ops::conv {

void ConvCall::allocate_results() {
  const auto like = [](const at::Tensor& given) {
    return given.defined() ? empty_in_dtype_of(given, given.sym_sizes()) : at::Tensor();
  };
  if (form != Form::kBackward) {
    out = like(x);
    if (returns_state) final_state = empty_in_dtype_of(x, state_shape);
    return;
  }
  grad_x = like(x);
  grad_weight = like(weight);
  grad_bias = like(bias);
  grad_state = like(state);
}

}  // namespace linattn::ops::conv
