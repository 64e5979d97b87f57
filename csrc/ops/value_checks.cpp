#include "ops/value_checks.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "ops/check.h"

namespace linattn::ops {
namespace {

// Softmax gives no weight at all to a key whose score is lowered this far.
at::Tensor hides(const at::Tensor& mask) {
  if (!mask.is_meta()) check_storage("the mask", mask);
  return mask.is_floating_point() ? mask.lt(-1000) : mask;
}

at::Tensor padding_from_additive(const at::Tensor& mask) {
  TORCH_CHECK_TYPE(mask.is_floating_point(), "linattn: an additive mask must be floating, got ",
                   mask.scalar_type());
  at::Tensor ignored = hides(mask);
  if (!mask.is_meta()) {
    TORCH_CHECK(ignored.logical_or(mask.eq(0)).all().item<bool>(),
                "linattn: a float key_padding_mask must hold only 0 and -inf");
  }
  return ignored;
}

// Returns a scalar False, for the caller to use.
at::Tensor check_mask_shape(const at::Tensor& mask, c10::SymInt queries, c10::SymInt keys) {
  TORCH_CHECK_TYPE(mask.scalar_type() == at::kBool || mask.is_floating_point(),
                   "linattn: attn_mask must be bool or floating, got ", mask.scalar_type());
  TORCH_CHECK_VALUE((mask.dim() == 2 || mask.dim() == 3) && mask.sym_size(-2) == queries &&
                        mask.sym_size(-1) == keys,
                    "linattn: attn_mask must have shape [", queries, ", ", keys, "], got ",
                    mask.sym_sizes());
  return at::zeros({}, mask.options().dtype(at::kBool));
}

at::Tensor check_mask_contents(const at::Tensor& mask, c10::SymInt queries, c10::SymInt keys) {
  at::Tensor result = check_mask_shape(mask, queries, keys);
  const at::Tensor later = at::ones({mask.size(-2), mask.size(-1)}, result.options()).triu(1);
  TORCH_CHECK_VALUE(hides(mask).where(later, mask.eq(0)).all().item<bool>(),
                    "linattn: attn_mask must be the causal mask, with True or -inf above the "
                    "diagonal alone; linear attention can apply no other");
  return result;
}

void refuse_if(const at::Tensor& condition, c10::string_view message) {
  if (condition.is_meta()) return;
  TORCH_CHECK_VALUE(!condition.any().item<bool>(), message);
}

}  // namespace

void define_value_checks(torch::Library& library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe};
  library.def("_padding_from_additive(Tensor mask) -> Tensor", tags);
  library.impl("_padding_from_additive", kAnyDevice, &padding_from_additive);
  library.def("_check_causal_mask(Tensor mask, SymInt queries, SymInt keys) -> Tensor", tags);
  library.impl("_check_causal_mask", kAnyDevice, &check_mask_contents);
  library.impl("_check_causal_mask", c10::DispatchKey::Meta, &check_mask_shape);
  // TorchScript drops an operator that returns nothing, unless its alias analysis is conservative.
  library.def(torch::schema("_refuse_if(Tensor condition, str message) -> ()",
                            c10::AliasAnalysisKind::CONSERVATIVE),
              tags);
  library.impl("_refuse_if", kAnyDevice, &refuse_if);
  library.impl("_refuse_if", c10::DispatchKey::Meta, &refuse_if);
}

}  // namespace linattn::ops
