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

TEST_F(Api, AStepTakesSlots) {
  const auto token = [](const at::Tensor& x) { return x.narrow(2, 0, 1); };
  State state = std::get<1>(linear_attention_with_state(query, key, value));
  State swapped{state.kv.flip(0), state.z.flip(0)};
  const Options options{.slots = torch::tensor({1, 0})};
  EXPECT_TRUE(decode_step(token(query), token(key), token(value), swapped, options)
                  .equal(decode_step(token(query), token(key), token(value), state)));
  EXPECT_TRUE(swapped.kv.flip(0).equal(state.kv));
  EXPECT_THROW(linear_attention(query, key, value, options), c10::ValueError);
}

TEST(Norm, FollowsTheDefinitionWithItsOptionsAndGradients) {
  const at::Tensor x = at::rand({3, 8}, at::kDouble).requires_grad_();
  const at::Tensor gate = at::rand({3, 8}, at::kDouble);
  const at::Tensor weight = at::rand({8}, at::kDouble);
  const at::Tensor out = gated_rms_norm(
      x, gate, weight, {.eps = 0.5, .group_size = 4, .activation = "sigmoid", .gate_first = true});
  const at::Tensor groups = (x * gate.sigmoid()).view({3, 2, 4});
  const at::Tensor expected =
      (groups / (groups.square().mean(2, true) + 0.5).sqrt()).view({3, 8}) * weight;
  EXPECT_TRUE(at::allclose(out, expected));
  (out - expected).sum().backward();
  EXPECT_LT(x.grad().abs().max().item<double>(), 1e-12);
  EXPECT_THROW(gated_rms_norm(x, {}, {}, {.group_size = 3}), c10::ValueError);
}

TEST(Conv, FollowsTorchsOwnAndContinuesByAStep) {
  const at::Tensor x = at::rand({2, 6, 5}, at::kDouble);
  const at::Tensor weight = at::rand({5, 3}, at::kDouble).requires_grad_();
  const ConvOptions silu{.activation = "silu"};
  const at::Tensor whole = causal_conv1d(x, weight, {}, silu);
  const at::Tensor padded = torch::conv1d(x.mT(), weight.unsqueeze(1), {}, 1, 2, 1, 5);
  const at::Tensor expected = torch::silu(padded.narrow(2, 0, 6).mT());
  EXPECT_TRUE(whole.allclose(expected));
  (whole.sum() - expected.sum()).backward();
  EXPECT_LT(weight.grad().abs().max().item<double>(), 1e-12);

  const torch::NoGradGuard no_grad;
  const at::Tensor state = std::get<1>(causal_conv1d_with_state(x.narrow(1, 0, 5), weight));
  const at::Tensor last = x.narrow(1, 5, 1);
  EXPECT_TRUE(causal_conv1d_step(last, weight, {}, state, silu).equal(whole.narrow(1, 5, 1)));
  EXPECT_TRUE(state.equal(x.narrow(1, 4, 2).mT()));
  const at::Tensor rows = torch::tensor({0, 1});
  EXPECT_THROW(causal_conv1d(x, weight, {}, {.slots = rows}), c10::ValueError);
  EXPECT_THROW(causal_conv1d_step(last, weight, {}, state, {.cu_seqlens = rows}), c10::ValueError);
}

TEST(Conv, AStepServesAPool) {
  const at::Tensor x = at::rand({1, 6, 5});
  const at::Tensor weight = at::rand({5, 3});
  const auto inputs_before = [&](int token) { return x[0].narrow(0, token - 2, 2).t(); };
  const auto one = [](int number) { return torch::tensor({number}); };
  const at::Tensor pool = at::rand({3, 5, 2});
  const at::Tensor out = causal_conv1d_step(
      x, weight, {}, pool,
      {.cu_seqlens = torch::tensor({0, 6}),
       .slots = one(2),
       .serving = {.read_slots = one(-1), .snapshot_at = one(3), .snapshot_slots = one(0)}});
  EXPECT_TRUE(out.equal(causal_conv1d(x, weight)));
  EXPECT_TRUE(pool[2].equal(inputs_before(6)));

  const at::Tensor draft = x.narrow(1, 3, 3);
  const ConvOptions verify{.slots = one(0), .serving = {.dry_run = true}};
  EXPECT_TRUE(causal_conv1d_step(draft, weight, {}, pool, verify).equal(out.narrow(1, 3, 3)));
  EXPECT_TRUE(pool[0].equal(inputs_before(3)));
  causal_conv1d_step(draft, weight, {}, pool, {.slots = one(0), .serving = {.accepted = one(1)}});
  EXPECT_TRUE(pool[0].equal(inputs_before(4)));
  EXPECT_THROW(causal_conv1d(x, weight, {}, {.serving = {.dry_run = true}}), c10::ValueError);
}

TEST(Rwkv6, ContinuesByAStep) {
  const at::Tensor x = at::rand({4, 2, 9, 3, 4}, at::kDouble) - 1;
  const at::Tensor u = at::rand({3, 4}, at::kDouble);
  const auto all = x.unbind();
  const auto start = x.narrow(2, 0, 8).unbind();
  const auto last = x.narrow(2, 8, 1).unbind();
  const Rwkv6Options half{.scale = 0.5};
  const at::Tensor whole = rwkv6(all[0], all[1], all[2], all[3], u, half);
  const auto [out, state] = rwkv6_with_state(start[0], start[1], start[2], start[3], u);
  EXPECT_TRUE(out.allclose(2 * whole.narrow(1, 0, 8)));
  const at::Tensor next = rwkv6_step(last[0], last[1], last[2], last[3], u, state, half);
  EXPECT_TRUE(next.allclose(whole.narrow(1, 8, 1)));
}

TEST(Weighted, AnMlstmContinuesByAStep) {
  const at::Tensor x = at::rand({3, 2, 9, 3, 4}, at::kDouble);
  const at::Tensor logits = at::rand({2, 2, 9, 3}, at::kDouble);
  const MlstmGates gates = mlstm_gates(logits[0], logits[1]);
  const at::Tensor ones = x[2].narrow(3, 0, 1).pow(0);
  const at::Tensor sums = weighted_attention(x[0], x[1], ones, gates.g, gates.weight).squeeze(3);
  const at::Tensor divisor = mlstm_divisor(sums, gates.m, 0.25);
  EXPECT_TRUE(divisor.allclose(sums.maximum(gates.m.neg().exp()) + 0.25));
  const at::Tensor whole =
      weighted_attention(x[0], x[1], x[2], gates.g, gates.weight, {.divisor = divisor});

  const auto start = x.narrow(2, 0, 8).unbind();
  const auto last = x.narrow(2, 8, 1).unbind();
  const auto [early, m] =
      mlstm_gates_with_state(logits[0].narrow(1, 0, 8), logits[1].narrow(1, 0, 8));
  const auto [out, state] =
      weighted_attention_with_state(start[0], start[1], start[2], early.g, early.weight);
  EXPECT_TRUE(out.allclose((whole * divisor.unsqueeze(3)).narrow(1, 0, 8)));
  const MlstmGates late = mlstm_gates_step(logits[0].narrow(1, 8, 1), logits[1].narrow(1, 8, 1), m);
  const at::Tensor next = weighted_attention_step(last[0], last[1], last[2], late.g, late.weight,
                                                  state, {.divisor = divisor.narrow(1, 8, 1)});
  EXPECT_TRUE(next.allclose(whole.narrow(1, 8, 1)));
}

TEST(Weighted, ATokenReadsAllOfItsPositionsUnderTheirOwnWeights) {
  const at::Tensor ones = at::rand({1, 2, 1, 1}).pow(0);
  const at::Tensor gate = ones.squeeze(3);
  const at::Tensor out =
      weighted_attention(ones, ones, ones, -gate, gate, {.own_weight = 3 * gate, .rank = 2});
  EXPECT_TRUE(out.allclose(6 * ones));
}

TEST(Rwkv7, ContinuesByAStep) {
  const at::Tensor x = at::rand({6, 2, 9, 3, 4}, at::kDouble) - 1;
  const auto part = [&](int first, int count) { return x.narrow(2, first, count).unbind(); };
  const auto all = part(0, 9);
  const auto start = part(0, 8);
  const auto last = part(8, 1);
  const Rwkv7Options half{.scale = 0.5};
  const at::Tensor whole = rwkv7(all[0], all[1], all[2], all[3], all[4], all[5], half);
  const auto [out, state] =
      rwkv7_with_state(start[0], start[1], start[2], start[3], start[4], start[5]);
  EXPECT_TRUE(out.allclose(2 * whole.narrow(1, 0, 8)));
  const at::Tensor next =
      rwkv7_step(last[0], last[1], last[2], last[3], last[4], last[5], state, half);
  EXPECT_TRUE(next.allclose(whole.narrow(1, 8, 1)));
  EXPECT_THROW(
      rwkv7(all[0], all[1], all[2], all[3], all[4], all[5], {.slots = torch::tensor({0, 1})}),
      c10::ValueError);
}

// Each is linear attention with heads first, and continues by a step.
class Models : public testing::Test {
 protected:
  static at::Tensor first(const at::Tensor& x) { return x.narrow(1, 0, 8); }
  static at::Tensor last(const at::Tensor& x) { return x.narrow(1, 8, 1); }
  static at::Tensor swapped(const at::Tensor& x) { return x.transpose(1, 2); }

  at::Tensor expected(const at::Tensor& log_decay, const at::Tensor& beta = {}) const {
    return swapped(linear_attention(swapped(q), swapped(k), swapped(v),
                                    {.is_causal = true,
                                     .feature_map = "identity",
                                     .normalize = false,
                                     .log_decay = log_decay,
                                     .beta = beta}));
  }

  at::Tensor q = at::rand({2, 9, 3, 4}, at::kDouble);
  at::Tensor k = at::rand({2, 9, 3, 4}, at::kDouble) / 2;
  at::Tensor v = at::rand({2, 9, 3, 5}, at::kDouble);
  at::Tensor g = -at::rand({2, 9, 3, 4}, at::kDouble);
  at::Tensor b = at::rand({2, 9, 3}, at::kDouble);
};

TEST_F(Models, Retention) {
  const at::Tensor gamma = 1 - torch::tensor({1.0 / 32, 1.0 / 64, 1.0 / 128}, at::kDouble);
  const at::Tensor whole = expected(gamma.log());
  EXPECT_TRUE(retention(q, k, v).allclose(whole));
  EXPECT_TRUE(retention(q, k, v, {.gamma = gamma / 2}).allclose(expected((gamma / 2).log())));
  const auto [out, state] = retention_with_state(first(q), first(k), first(v));
  EXPECT_TRUE(retention_step(last(q), last(k), last(v), state).allclose(last(whole)));
}

TEST_F(Models, Gla) {
  const at::Tensor whole = expected(swapped(g));
  EXPECT_TRUE(gla(q, k, v, g, {.scale = 1}).allclose(2 * whole));
  const auto [out, state] = gla_with_state(first(q), first(k), first(v), first(g));
  EXPECT_TRUE(gla_step(last(q), last(k), last(v), last(g), state).allclose(last(whole)));
  EXPECT_THROW(gla(q, k, v, b), c10::ValueError);
}

TEST_F(Models, GatedDeltaRule) {
  const at::Tensor whole = expected(swapped(-b), swapped(b));
  EXPECT_TRUE(gated_delta_rule(q, k, v, -b, b).allclose(whole));
  EXPECT_TRUE(gated_delta_rule(q, k, v, {}, {}).allclose(expected({}, swapped(b * 0 + 1))));
  const auto [out, state] =
      gated_delta_rule_with_state(first(q), first(k), first(v), first(-b), first(b));
  EXPECT_TRUE(gated_delta_rule_step(last(q), last(k), last(v), last(-b), last(b), state)
                  .allclose(last(whole)));
}

TEST_F(Models, KdaWithRawGates) {
  const at::Tensor log_rate = at::rand({3}, at::kDouble);
  const at::Tensor bias = at::rand({3, 4}, at::kDouble);
  const DeltaOptions raw{.use_gate_in_kernel = true,
                         .A_log = log_rate,
                         .dt_bias = bias.flatten(),
                         .lower_bound = -2,
                         .use_beta_sigmoid_in_kernel = true,
                         .allow_neg_eigval = true};
  const at::Tensor log_decay = -2 * (log_rate.exp().unsqueeze(1) * (g + bias)).sigmoid();
  const at::Tensor whole = expected(swapped(log_decay), swapped(2 * b.sigmoid()));
  EXPECT_TRUE(kda(q, k, v, g, b, raw).allclose(whole));
  const auto [out, state] =
      kda_with_state(first(q), first(k), first(v), first(g), first(b), {}, raw);
  EXPECT_TRUE(
      kda_step(last(q), last(k), last(v), last(g), last(b), state, raw).allclose(last(whole)));
}

TEST(Ssd, ContinuesByAStep) {
  const at::Tensor x = at::rand({2, 9, 4, 3}, at::kDouble);
  const at::Tensor dt = at::rand({2, 9, 4}, at::kDouble);
  const at::Tensor rate = -at::rand({4}, at::kDouble);
  const at::Tensor b = at::rand({2, 9, 2, 5}, at::kDouble);
  const auto first = [](const at::Tensor& t) { return t.narrow(1, 0, 8); };
  const auto last = [](const at::Tensor& t) { return t.narrow(1, 8, 1); };
  const SsdOptions options{.D = rate, .dt_limit = {0.2, 0.7}};
  const at::Tensor whole = ssd(x, dt.clamp(0.2, 0.7), rate, b, b) + rate.unsqueeze(1) * x;
  const auto [out, state] =
      ssd_with_state(first(x), first(dt), rate, first(b), first(b), {}, options);
  EXPECT_TRUE(out.allclose(first(whole)));
  EXPECT_TRUE(
      ssd_step(last(x), last(dt), rate, last(b), last(b), state, options).allclose(last(whole)));
}

TEST(Scans, TheSelectiveOneIsTheGatedOneWithOnePlane) {
  const at::Tensor x = at::rand({2, 9, 5}, at::kDouble).requires_grad_();
  const at::Tensor dt = at::rand({2, 9, 5}, at::kDouble);
  const at::Tensor rate = -at::rand({5}, at::kDouble);
  const at::Tensor skip = at::rand({5}, at::kDouble);
  const at::Tensor ones = at::ones({2, 9, 1, 1}, at::kDouble);
  const at::Tensor clamped = dt.clamp(0.2, 0.7);
  const at::Tensor expected = 2 * gated_scan(clamped * x, clamped * rate) + skip * x;
  const SelectiveScanOptions options{.D = skip, .dt_limit = {0.2, 0.7}};
  const at::Tensor out = selective_scan(x, dt, rate.unsqueeze(1), ones, 2 * ones, options);
  EXPECT_TRUE(out.allclose(expected));
  (out.sum() - expected.sum()).backward();
  EXPECT_LT(x.grad().abs().max().item<double>(), 1e-12);
}

TEST(Scans, ContinueByAStep) {
  const auto first = [](const at::Tensor& x) { return x.narrow(1, 0, 8); };
  const auto last = [](const at::Tensor& x) { return x.narrow(1, 8, 1); };
  const at::Tensor x = at::rand({2, 9, 5}, at::kDouble);
  const at::Tensor g = -at::rand({2, 9, 5}, at::kDouble);
  at::Tensor state = std::get<1>(gated_scan_with_state(first(x), first(g)));
  EXPECT_TRUE(gated_scan_step(last(x), last(g), state).allclose(last(gated_scan(x, g))));

  const at::Tensor w = -at::rand({5}, at::kDouble);
  const at::Tensor u = at::rand({5}, at::kDouble);
  const at::Tensor means = rwkv4(g, x, w, u);
  EXPECT_TRUE(means.select(1, 0).allclose(x.select(1, 0)));
  state = std::get<1>(rwkv4_with_state(first(g), first(x), w, u));
  EXPECT_TRUE(rwkv4_step(last(g), last(x), w, u, state).allclose(last(means)));

  const at::Tensor A = -at::rand({5, 3}, at::kDouble);
  const at::Tensor B = at::rand({2, 9, 1, 3}, at::kDouble);
  state = std::get<1>(selective_scan_with_state(first(x), first(x), A, first(B), first(B)));
  EXPECT_TRUE(selective_scan_step(last(x), last(x), A, last(B), last(B), state)
                  .allclose(last(selective_scan(x, x, A, B, B))));

  const at::Tensor rows = torch::tensor({0, 1});
  EXPECT_THROW(gated_scan(x, g, {.slots = rows}), c10::ValueError);
  EXPECT_THROW(gated_scan_step(last(x), last(g), x.select(1, 0).clone(), {.cu_seqlens = rows}),
               c10::ValueError);
}

TEST_F(Api, TheWindowIsSoftmaxAndContinuesByAStep) {
  const at::Tensor scores = query.matmul(key.mT()).div(2).exp().tril();
  value.requires_grad_();
  windowed_attention(query, key, value, 7, {.sinks = 2}).sum().backward();
  EXPECT_TRUE(value.grad().select(3, 0).allclose(scores.div(scores.sum(3, true)).sum(2)));
  value.requires_grad_(false);

  const auto first = [](const at::Tensor& x) { return x.narrow(2, 0, 8); };
  const auto last = [](const at::Tensor& x) { return x.narrow(2, 8, 1); };
  const WindowOptions options{.sinks = 1, .linear_log_weight = -2};
  auto [out, state] =
      windowed_attention_with_state(first(query), first(key), first(value), {}, 3, options);
  const at::Tensor whole = windowed_attention(query, key, value, 3, options);
  EXPECT_TRUE(out.allclose(first(whole)));
  EXPECT_TRUE(windowed_decode_step(last(query), last(key), last(value), state, 3, options)
                  .allclose(last(whole)));
  EXPECT_TRUE(state.key.equal(key.index_select(2, torch::tensor({0, 6, 7, 8}))));
  EXPECT_THROW(windowed_decode_step(last(query), last(key), last(value), state, 4),
               c10::ValueError);
  EXPECT_THROW(windowed_attention(query, key, value, 3, {.slots = state.length}), c10::ValueError);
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
