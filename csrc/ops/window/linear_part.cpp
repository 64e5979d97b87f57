#include "ops/window/linear_part.h"

#include <ATen/ops/empty.h>

#include <limits>
#include <utility>

namespace linattn::ops::window {

LinearPart::LinearPart(const Backend& backend, const WindowCall& call, const Histories& histories)
    : backend_(backend),
      call_(call),
      histories_(histories),
      is_shifted_(!call.key_padding_mask.defined() && !call.cu_seqlens.defined() &&
                  !call.kv.defined() && !call.returns_state && !call.is_invariant),
      length_(call.key.size(2)) {
  if (is_shifted_) {
    first_query_ = std::min(histories.layout().state_rows(), length_);
    first_key_ = std::min(histories.layout().sinks, length_);
    length_ -= first_query_;
    linear_.key = of_keys(call.key_features.defined() ? call.key_features : call.key);
    linear_.value = of_keys(call.value);
  } else {
    gather_evicted();
  }
  linear_.query = of_queries(call.linear_query());
  linear_.kv = call.kv;
  linear_.z = call.z;
  linear_.cu_seqlens = call.cu_seqlens;
  linear_.slots = call.slots;
  linear_.read_slots = call.read_slots;
  linear_.snapshot_at = call.snapshot_at;
  linear_.snapshot_slots = call.snapshot_slots;
  linear_.accepted = call.accepted;
  linear_.dry_run = call.dry_run;
  linear_.is_invariant = call.is_invariant;
  linear_.feature_map = call.feature_map.value_or("");
  // The least eps that keeps the inverse of a subnormal denominator finite.
  linear_.eps = call.checked.dtype == DType::kFloat64 ? std::numeric_limits<double>::min()
                                                      : std::numeric_limits<float>::min();
  linear_.form = call.form == Form::kStep ? Form::kStep : Form::kWithState;
  linear_.check();
}

void LinearPart::forward(const at::Tensor& far, const at::Tensor& denominators) {
  linear_.out = clear_outside(far, first_query_);
  linear_.denominators = clear_outside(denominators, first_query_);
  linear_.final_kv = call_.final_kv;
  linear_.final_z = call_.final_z;
  backend_.linear_attention(linear_);
}

void LinearPart::backward(const at::Tensor& blends, const at::Tensor& grad_query,
                          const HistoryTensors& key, const HistoryTensors& value) {
  const auto gradient_of = [&](const at::Tensor& operand, const HistoryTensors& grads) {
    if (is_shifted_) return clear_outside(grads.tokens, first_key_);
    grads.clear();
    return empty_like_given(operand);
  };
  linear_.form = Form::kBackward;
  linear_.blends = of_queries(blends);
  linear_.grad_out = of_queries(call_.grad_out);
  linear_.grad_final_kv = call_.grad_final_kv;
  linear_.grad_final_z = call_.grad_final_z;
  linear_.grad_query = clear_outside(grad_query, first_query_);
  linear_.grad_key = gradient_of(linear_.key, key);
  linear_.grad_value = gradient_of(linear_.value, value);
  linear_.grad_kv = call_.grad_kv;
  linear_.grad_z = call_.grad_z;
  backend_.linear_attention(linear_);
  if (is_shifted_) return;
  histories_.scatter(Gather::What::kEvicted, {key, linear_.grad_key}, {value, linear_.grad_value});
}

at::Tensor LinearPart::of_queries(const at::Tensor& x) const {
  return is_shifted_ ? x.narrow(2, first_query_, length_) : x;
}

at::Tensor LinearPart::of_keys(const at::Tensor& x) const {
  return x.narrow(2, first_key_, length_);
}

// Gives the tokens that linear attention writes, from `first` on, and zeroes the others.
at::Tensor LinearPart::clear_outside(const at::Tensor& result, std::int64_t first) const {
  if (!is_shifted_) return result;
  ask_for_huge_pages(result);
  result.slice(2, 0, first).zero_();
  result.slice(2, first + length_).zero_();
  return result.narrow(2, first, length_);
}

void LinearPart::gather_evicted() {
  const bool has_features = call_.key_features.defined();
  Gathered key{has_features ? HistoryTensors{call_.key_features, call_.state_key_features}
                            : HistoryTensors{call_.key, call_.state_key},
               {}};
  const bool is_given = call_.has_evicted_features();
  if (!is_given) key.rows = empty_like_given(key.history.tokens);
  linear_.key = is_given ? call_.key_features : key.rows;
  linear_.value = empty_like_given(call_.value);
  linear_.key_padding_mask =
      at::empty({call_.key.size(0), length_}, call_.key.options().dtype(at::kBool));
  if (call_.form == Form::kStep && call_.state_key_features.defined())
    histories_.by_sequence().gather(Gather::What::kEvicted, std::exchange(key, {}), {});
  histories_.gather(Gather::What::kEvicted, key, {{call_.value, call_.state_value}, linear_.value},
                    linear_.key_padding_mask);
}

}  // namespace linattn::ops::window
