// The public C++ calls.
#include "ops/call.h"

namespace linattn {

using ops::Op;

at::Tensor linear_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const Options& options) {
  return ops::dispatch({Op::kAttention, query, key, value, {}, options})[0];
}

std::tuple<at::Tensor, State> linear_attention_with_state(const at::Tensor& query,
                                                          const at::Tensor& key,
                                                          const at::Tensor& value,
                                                          const std::optional<State>& state,
                                                          const Options& options) {
  const ops::Results results =
      ops::dispatch({Op::kWithState, query, key, value, state.value_or(State{}), options});
  return {results[0], {results[1], results[2]}};
}

at::Tensor decode_step(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                       State& state, const Options& options) {
  TORCH_CHECK_VALUE(!options.cu_seqlens.defined(), "linattn: decode_step takes no cu_seqlens");
  return ops::dispatch({Op::kDecodeStep, query, key, value, state, options})[0];
}

}  // namespace linattn
