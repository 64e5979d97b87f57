// Under autocast the tokens go to the lower precision, as for scaled_dot_product_attention.
// The state stays float32, and so do gates.
#include <ATen/autocast_mode.h>

#include "ops/registration.h"

namespace linattn::ops {
namespace {

template <c10::DeviceType kDevice>
Results cast_tokens(Call call) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  for (at::Tensor* tokens : {&call.query, &call.key, &call.value}) {
    *tokens =
        at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), *tokens, kDevice);
  }
  for (at::Tensor* gates : {&call.options.log_decay, &call.options.beta}) {
    if (gates->defined() && call.query.defined() && gates->dtype() != call.query.dtype()) {
      *gates = at::autocast::cached_cast(at::kFloat, *gates, kDevice);
    }
  }
  return dispatch(call);
}

constexpr std::initializer_list<Op> kCastOps = {Op::kAttention, Op::kWithState, Op::kDecodeStep};

}  // namespace

TORCH_LIBRARY_IMPL(linattn, AutocastCPU, m) { implement<cast_tokens<at::kCPU>>(m, kCastOps); }
TORCH_LIBRARY_IMPL(linattn, AutocastCUDA, m) { implement<cast_tokens<at::kCUDA>>(m, kCastOps); }

}  // namespace linattn::ops
