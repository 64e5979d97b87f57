// Trains one layer to give the running mean of its input, and then decodes through its state.
#include <linattn/linattn.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

constexpr int kBatch = 8, kLength = 48, kWidth = 16, kPrompt = 40;

// Returns whether the loss fell tenfold.
bool train(linattn::nn::LinearAttention& layer) {
  torch::optim::Adam optimizer(layer->parameters(), 0.02);
  std::vector<float> losses;
  for (int step = 0; step <= 100; ++step) {
    const at::Tensor x = torch::randn({kBatch, kLength, kWidth});
    const at::Tensor mean = x.cumsum(1) / torch::arange(1, kLength + 1).unsqueeze(1);
    const at::Tensor loss = torch::mse_loss(layer(x), mean);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    losses.push_back(loss.item<float>());
    if (step % 20 == 0) std::cout << "step " << step << ", loss " << losses.back() << '\n';
  }
  return losses.back() < losses.front() / 10;
}

// Returns whether decoding gave what the parallel form does.
bool decode(linattn::nn::LinearAttention& layer) {
  const torch::NoGradGuard no_grad;
  const at::Tensor x = torch::randn({kBatch, kLength, kWidth});
  auto [prompt_output, state] = layer->step(x.narrow(1, 0, kPrompt));
  std::vector<at::Tensor> outputs{prompt_output};
  for (int t = kPrompt; t < kLength; ++t) outputs.push_back(layer->step_(x.narrow(1, t, 1), state));
  const auto gap = (torch::cat(outputs, 1) - layer(x)).abs().max().item<float>();
  std::cout << "decoded and parallel outputs differ by " << gap << '\n';
  return gap < 1e-5;
}

}  // namespace

int main() try {
  torch::manual_seed(0);
  linattn::nn::LinearAttention layer(
      linattn::nn::LinearAttentionOptions{.embed_dim = kWidth, .num_heads = 2, .is_causal = true});
  return train(layer) && decode(layer) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
