// The public header, in a process without Python.
#include <ATen/ops/allclose.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>
#include <linattn/linattn.h>
#include <torch/nn/modules/container/sequential.h>

namespace linattn {
namespace {

class Api : public testing::Test {
 protected:
  at::Tensor query = at::rand({2, 3, 9, 4}, at::kDouble);
  at::Tensor key = at::rand({2, 3, 9, 4}, at::kDouble);
  at::Tensor value = at::rand({2, 3, 9, 5}, at::kDouble);
};

TEST_F(Api, OutputAndGradientFollowTheDefinition) {
  value.requires_grad_();
  const at::Tensor out = linear_attention(
      query, key, value,
      {.is_causal = true, .feature_map = "identity", .normalize = false, .scale = 1});
  out.sum().backward();
  const at::Tensor scores = query.matmul(key.mT()).tril();
  EXPECT_TRUE(at::allclose(out, scores.matmul(value)));
  EXPECT_TRUE(at::allclose(value.grad(), scores.sum(2).unsqueeze(3)));
}

TEST_F(Api, DecodingContinuesAPrefill) {
  const auto first = [](const at::Tensor& x) { return x.narrow(2, 0, 8); };
  const auto last = [](const at::Tensor& x) { return x.narrow(2, 8, 1); };
  auto [out, state] = linear_attention_with_state(first(query), first(key), first(value));
  const at::Tensor whole = linear_attention(query, key, value, {.is_causal = true});
  EXPECT_TRUE(at::allclose(out, first(whole)));
  EXPECT_TRUE(at::allclose(decode_step(last(query), last(key), last(value), state), last(whole)));
}

TEST_F(Api, GatesAreOptionsWithGradients) {
  const auto gate = [&](double x) {
    return at::full(value.sizes().slice(0, 3), x, value.options()).requires_grad_();
  };
  const Options forgetful{.is_causal = true, .eps = 0, .log_decay = gate(-1e4)};
  EXPECT_TRUE(linear_attention(query, key, value, forgetful).allclose(value, 0, 1e-5));
  const Options idle{.is_causal = true, .normalize = false, .beta = gate(0)};
  const at::Tensor out = linear_attention(query, key, value, idle);
  EXPECT_FALSE(out.any().item<bool>());
  out.sum().backward();
  EXPECT_TRUE(idle.beta.grad().all().item<bool>());
}

TEST(Module, IsAnOrdinaryTorchModule) {
  nn::LinearAttention layer(nn::LinearAttentionOptions{
      .embed_dim = 8, .num_heads = 4, .is_causal = false, .num_kv_heads = 2, .bias = false});
  EXPECT_EQ(layer->named_parameters().keys(),
            (std::vector<std::string>{"q_proj.weight", "k_proj.weight", "v_proj.weight",
                                      "out_proj.weight"}));
  EXPECT_EQ(layer->k_proj->weight.size(0), 4);
  const at::Tensor x = at::rand({2, 5, 8});
  torch::nn::Sequential copy(std::dynamic_pointer_cast<nn::LinearAttentionImpl>(layer->clone()));
  EXPECT_TRUE(copy->forward(x).equal(layer(x)));
  const at::Tensor last_two = torch::arange(5).ge(3).expand({2, 5});
  EXPECT_TRUE(layer(x, last_two).narrow(1, 0, 3).allclose(layer(x.narrow(1, 0, 3)), 0, 1e-6));
  EXPECT_THROW(layer->step(x), c10::Error);
  EXPECT_THROW(layer(x[0]), c10::ValueError);
}

TEST_F(Api, BadArgumentsThrow) {
  EXPECT_THROW(linear_attention(query, key, value, {.feature_map = "gelu"}), c10::ValueError);
  EXPECT_THROW(linear_attention(query, {}, value), c10::TypeError);
}

}  // namespace
}  // namespace linattn
