// The linear part of a call: normalised linear attention in which each token writes the key and
// value that it evicts from the window.
#pragma once

#include "ops/attention/call.h"
#include "ops/window/histories.h"

namespace linattn::ops::window {

class LinearPart {
 public:
  LinearPart(const Backend& backend, const WindowCall& call, const Histories& histories);

  // Fills both, and the final kv and z. A step updates those in place.
  void forward(const at::Tensor& far, const at::Tensor& denominators);

  // Fills the gradients of the linear part's own operands: its query, key and value, kv and z.
  void backward(const at::Tensor& blends, const at::Tensor& grad_query, const HistoryTensors& key,
                const HistoryTensors& value);

 private:
  at::Tensor of_queries(const at::Tensor& x) const;
  at::Tensor of_keys(const at::Tensor& x) const;
  at::Tensor clear_outside(const at::Tensor& result, std::int64_t first) const;
  void gather_evicted();

  const Backend& backend_;
  const WindowCall& call_;
  const Histories& histories_;
  // Without a mask, offsets or a state, token t evicts token t - window. Then the operands are
  // views of `length_` tokens, and nothing is copied. A call that returns a state does without, so
  // that no state and one of zeros give the same bits. Nor does an invariant call shift, whose
  // chunks must start where the tokens' do.
  bool is_shifted_;
  std::int64_t length_;
  std::int64_t first_query_ = 0;
  std::int64_t first_key_ = 0;
  attention::AttentionCall linear_;
};

}  // namespace linattn::ops::window
