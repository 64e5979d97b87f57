#include "ops/window/histories.h"

#include <ATen/ops/argsort.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/check.h"

namespace linattn::ops::window {
namespace {

HistoryRows described(const HistoryTensors& tensors, const Rows& tokens, const Rows& state) {
  const DType dtype = kernel_dtype("a history", tensors.tokens);
  return {tokens, state, dtype,
          tensors.state.defined() ? kernel_dtype("a history", tensors.state) : dtype,
          static_cast<int>(tensors.tokens.size(3))};
}

}  // namespace

HistoryRows HistoryTensors::read(Views& views) const {
  return described(*this, views.tokens(tokens), views.tokens(state));
}

HistoryRows HistoryTensors::written(Views& views) const {
  return described(*this, views.result(tokens), views.result(state));
}

void HistoryTensors::clear() const {
  ask_for_huge_pages(tokens);
  tokens.zero_();
  if (state.defined()) state.zero_();
}

Histories::Histories(const Backend& backend, const WindowCall& call)
    : backend_(backend), call_(call) {
  const std::int64_t length = call.key.size(2);
  layout_.sequences = {view_integers(call.cu_seqlens), call.count_sequences(), length};
  layout_.pool = call.pool(call.kv);
  // Without a state to lay out, sizes beyond the length change nothing.
  const bool has_state = call.state_key.defined() || call.final_key.defined() ||
                         call.grad_final_key.defined() || call.grad_final_value.defined();
  layout_.sinks = (has_state ? call.sinks : call.sinks.min(length)).expect_int();
  layout_.window = (has_state ? call.window : call.window.min(length)).expect_int();
  if (call.length.defined())
    layout_.lengths = {call.length.const_data_ptr(), call.length.stride(0), true};

  layout_.mask = view_mask(call.key_padding_mask);
  if (!call.key_padding_mask.defined() || length <= 1) return;
  const at::Tensor& mask = call.key_padding_mask;
  counts_ = at::constant_pad_nd(mask.logical_not().cumsum(1), {1, 0}).contiguous();
  positions_ = at::argsort(mask.to(at::kByte), /*stable=*/true, 1).contiguous();
  layout_.counts = counts_.const_data_ptr<std::int64_t>();
  layout_.positions = positions_.const_data_ptr<std::int64_t>();
}

Histories Histories::by_sequence() const {
  Histories copy = *this;
  copy.layout_.is_by_sequence = true;
  return copy;
}

void Histories::gather(Gather::What what, const Gathered& key, const Gathered& value,
                       const at::Tensor& notes) const {
  Gather gather;
  gather.what = what;
  if (what == Gather::What::kEvicted && notes.defined())
    gather.evicts_none = notes.mutable_data_ptr<bool>();
  if (what == Gather::What::kFinal) gather.lengths = notes.mutable_data_ptr<std::int64_t>();
  run(gather, key, value);
}

void Histories::scatter(Gather::What what, const Gathered& key, const Gathered& value) const {
  Gather gather;
  gather.what = what;
  gather.backward = true;
  if (key.rows.defined() || value.rows.defined()) run(gather, key, value);
}

void Histories::run(Gather gather, const Gathered& key, const Gathered& value) const {
  gather.dtype = call_.checked.dtype;
  gather.layout = layout_;
  gather.heads = static_cast<int>(call_.value.size(1));
  Views views(call_.query, gather.heads, 1);
  const auto view = [&](const Gathered& of) -> Gather::Tensor {
    if (!of.rows.defined()) return {};
    gather.rows = of.rows.size(2);
    const DType dtype = kernel_dtype("gathered rows", of.rows);
    if (gather.backward) return {of.history.written(views), views.input(of.rows), dtype};
    return {of.history.read(views), views.result(of.rows), dtype};
  };
  gather.key = view(key);
  gather.value = view(value);
  backend_.gather(gather);
}

}  // namespace linattn::ops::window
