// linattn.nn.LinearAttention as a torch::nn module, with the same names for its parameters.
#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include "linattn/functional.h"

namespace linattn::nn {

// As in Options, new members are only ever added at the end.
struct LinearAttentionOptions {
  std::int64_t embed_dim;
  std::int64_t num_heads;
  bool is_causal;
  std::optional<std::int64_t> num_kv_heads = std::nullopt;  // by default num_heads
  std::string feature_map = "elu";
  bool normalize = true;
  double eps = 1e-6;
  std::optional<double> scale = std::nullopt;
  bool bias = true;
};

// Maps [B, T, E] to [B, T, E].
class LinearAttentionImpl : public torch::nn::Cloneable<LinearAttentionImpl> {
 public:
  explicit LinearAttentionImpl(LinearAttentionOptions given) : options(std::move(given)) {
    LinearAttentionImpl::reset();
  }

  void reset() override {
    const std::int64_t embed_dim = options.embed_dim;
    const std::int64_t heads = options.num_heads;
    const std::int64_t kv_heads = options.num_kv_heads.value_or(heads);
    TORCH_CHECK_VALUE(0 < heads && heads <= embed_dim && embed_dim % heads == 0,
                      "num_heads must divide embed_dim, ", embed_dim, ", got ", heads);
    TORCH_CHECK_VALUE(kv_heads > 0 && heads % kv_heads == 0, "num_kv_heads must divide num_heads, ",
                      heads, ", got ", kv_heads);
    const auto projection = [&](const char* name, std::int64_t to_heads) {
      return register_module(
          name, torch::nn::Linear(torch::nn::LinearOptions(embed_dim, embed_dim / heads * to_heads)
                                      .bias(options.bias)));
    };
    q_proj = projection("q_proj", heads);
    k_proj = projection("k_proj", kv_heads);
    v_proj = projection("v_proj", kv_heads);
    out_proj = projection("out_proj", heads);
  }

  at::Tensor forward(const at::Tensor& x, const at::Tensor& key_padding_mask = {},
                     const at::Tensor& cu_seqlens = {}) {
    const auto [q, k, v] = project(x);
    return merge(linear_attention(q, k, v, call_options(key_padding_mask, cu_seqlens)));
  }

  // Continues from `state` over any number of tokens, and returns the output and a new state.
  std::tuple<at::Tensor, State> step(const at::Tensor& x,
                                     const std::optional<State>& state = std::nullopt,
                                     const at::Tensor& key_padding_mask = {},
                                     const at::Tensor& cu_seqlens = {}) {
    require_causal();
    const auto [q, k, v] = project(x);
    auto [out, next] =
        linear_attention_with_state(q, k, v, state, call_options(key_padding_mask, cu_seqlens));
    return {merge(out), std::move(next)};
  }

  // Any number of tokens. Updates `state` in place, and is not differentiable.
  at::Tensor step_(const at::Tensor& x, State& state, const at::Tensor& key_padding_mask = {},
                   const at::Tensor& slots = {}, const at::Tensor& cu_seqlens = {},
                   const Serving& serving = {}) {
    require_causal();
    const auto [q, k, v] = project(x);
    Options step_options = call_options(key_padding_mask, cu_seqlens);
    step_options.slots = slots;
    step_options.serving = serving;
    return merge(decode_step(q, k, v, state, step_options));
  }

  LinearAttentionOptions options;
  torch::nn::Linear q_proj{nullptr}, k_proj{nullptr}, v_proj{nullptr}, out_proj{nullptr};

 protected:
  // Lets torch::nn::Sequential call forward() with x alone.
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())},
                           {2, torch::nn::AnyValue(at::Tensor())})

 private:
  void require_causal() const {
    TORCH_CHECK(options.is_causal, "linattn: step and step_ need a layer made with is_causal");
  }

  Options call_options(const at::Tensor& key_padding_mask, const at::Tensor& cu_seqlens) const {
    return {options.is_causal, options.feature_map, options.normalize, options.eps,
            options.scale,     key_padding_mask,    cu_seqlens};
  }

  std::array<at::Tensor, 3> project(const at::Tensor& x) {
    TORCH_CHECK_VALUE(x.dim() == 3 && x.size(2) == options.embed_dim,
                      "linattn: x must have shape [B, T, ", options.embed_dim, "], got ",
                      x.sizes());
    const auto split = [head_dim = options.embed_dim / options.num_heads](const at::Tensor& y) {
      return y.unflatten(2, {y.size(2) / head_dim, head_dim}).transpose(1, 2);
    };
    return {split(q_proj(x)), split(k_proj(x)), split(v_proj(x))};
  }

  at::Tensor merge(const at::Tensor& out) { return out_proj(out.transpose(1, 2).flatten(2)); }
};

TORCH_MODULE(LinearAttention);

}  // namespace linattn::nn
