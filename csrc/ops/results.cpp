#include "ops/results.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

namespace linattn::ops {
namespace {

// A dense tensor with adjacent columns, whose other dimensions are in `model`'s memory order.
// Those whose stride says nothing, of size 1 or expanded, stay where they are.
at::Tensor empty_in_order_of(const at::Tensor& model, c10::SymIntArrayRef sizes) {
  const auto strides = model.sym_strides();
  const auto ordered = [&](int d) {
    return !TORCH_GUARD_OR_FALSE(model.sym_size(d).sym_le(1)) &&
           !TORCH_GUARD_OR_FALSE(strides[d].sym_eq(0));
  };
  std::array order{0, 1, 2};  // outermost first
  for (const auto& [a, b] : {std::pair{0, 1}, {0, 2}, {1, 2}}) {
    if (ordered(a) && ordered(b) &&
        TORCH_GUARD_OR_FALSE(strides[order[a]].sym_lt(strides[order[b]]))) {
      std::swap(order[a], order[b]);
    }
  }
  std::array<c10::SymInt, 4> dense{1, 1, 1, 1};
  c10::SymInt span = sizes[3];
  for (int i = 2; i >= 0; --i) {
    dense[order[i]] = span;
    span *= sizes[order[i]].max(1);
  }
  return at::empty_strided_symint(sizes, dense, model.options());
}

}  // namespace

Results allocate_results(const Call& call, const Checked& checked) {
  const auto state_like = [&](bool wanted, c10::SymIntArrayRef sizes) {
    const at::TensorOptions options = call.query.options().dtype(checked.state_dtype);
    return wanted ? at::empty_symint(sizes, options) : at::empty({0}, options);
  };
  if (call.op == Op::kBackward) {
    const auto grad_of = [](const at::Tensor& x) { return empty_in_order_of(x, x.sym_sizes()); };
    const bool has_state = call.state.kv.defined();
    const auto gate_grad = [&](bool wanted, const at::Tensor& x) {
      return wanted && x.defined() ? at::empty_symint(x.sym_sizes(), x.options())
                                   : state_like(false, {});
    };
    return {grad_of(call.query),
            grad_of(call.key),
            grad_of(call.value),
            state_like(has_state, checked.kv),
            state_like(has_state, checked.z),
            gate_grad(call.wants_decay_grad, call.options.log_decay),
            gate_grad(true, call.options.beta)};
  }
  Results results{empty_in_order_of(call.query, checked.out)};
  if (call.op == Op::kWithState || call.op == Op::kForward) {
    results.push_back(state_like(call.returns_state, checked.kv));
    results.push_back(state_like(call.returns_state, checked.z));
  }
  if (call.op == Op::kForward) results.push_back(state_like(true, checked.centre));
  return results;
}

}  // namespace linattn::ops
