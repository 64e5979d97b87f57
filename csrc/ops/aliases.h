// Views that cost a third of torch's, since they bypass its dispatcher. Autograd does not know of
// them, so they must not be returned to the caller. An undefined tensor stays undefined.
#pragma once

#include <ATen/core/Tensor.h>

namespace linattn::ops {

// x.transpose(a, b) and x.unsqueeze(dim), for dimensions that are not negative.
at::Tensor transposed(const at::Tensor& x, int a, int b);
at::Tensor unsqueezed(const at::Tensor& x, int dim);

}  // namespace linattn::ops
