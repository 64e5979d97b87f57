#include "ops/aliases.h"

#include <typeinfo>

namespace linattn::ops {
namespace {

// Whether x is memory with plain sizes, and not a meta, fake or wrapped tensor.
bool is_concrete(const at::Tensor& x) {
  const c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  return typeid(impl) == typeid(c10::TensorImpl) && !impl.is_python_dispatch() && !impl.is_meta();
}

at::Tensor alias_of(const at::Tensor& x, at::IntArrayRef sizes, at::IntArrayRef strides) {
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(x.storage()), x.key_set(), x.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, x.storage_offset());
  return alias;
}

}  // namespace

at::Tensor transposed(const at::Tensor& x, int a, int b) {
  if (!x.defined()) return x;
  if (!is_concrete(x)) return x.transpose(a, b);
  at::DimVector sizes(x.sizes());
  at::DimVector strides(x.strides());
  std::swap(sizes[a], sizes[b]);
  std::swap(strides[a], strides[b]);
  return alias_of(x, sizes, strides);
}

at::Tensor unsqueezed(const at::Tensor& x, int dim) {
  if (!x.defined()) return x;
  if (!is_concrete(x)) return x.unsqueeze(dim);
  at::DimVector sizes(x.sizes());
  at::DimVector strides(x.strides());
  strides.insert(strides.begin() + dim, dim < x.dim() ? sizes[dim] * strides[dim] : 1);
  sizes.insert(sizes.begin() + dim, 1);
  return alias_of(x, sizes, strides);
}

}  // namespace linattn::ops
