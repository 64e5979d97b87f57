// The public C++ call.
#include "linattn/norm.h"
#include "ops/dispatch.h"
#include "ops/norm/call.h"
#include "ops/norm/operator.h"
#include "ops/signature.h"

namespace linattn {

at::Tensor gated_rms_norm(const at::Tensor& x, const at::Tensor& gate, const at::Tensor& weight,
                          const NormOptions& options) {
  ops::norm::NormCall call;
  call.x = x;
  call.gate = gate;
  call.weight = weight;
  call.eps = options.eps;
  call.group_size = options.group_size;
  call.activation = options.activation;
  call.gate_first = options.gate_first;
  ops::dispatch_public(ops::norm::get_operator()[ops::Form::kPlain], call);
  return call.out;
}

}  // namespace linattn
