// Continues a prompt with the model that `train_lm.py --save` compiled, and gives the text that
// train_lm.py printed. The package calls linattn's operators by name, and linking the library is
// what registers them.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <iterator>
#include <sstream>

namespace {

constexpr std::size_t kSampledBytes = 400;

// The model's inputs before any text: the last few bytes, and then its layers' states. Each has a
// line such as "torch.float32 1 4 32 32".
std::vector<at::Tensor> zeros_for(const std::string& description) {
  std::vector<at::Tensor> inputs;
  std::istringstream lines(description);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string dtype;
    words >> dtype;
    const std::vector<std::int64_t> shape(std::istream_iterator<std::int64_t>{words}, {});
    const at::ScalarType floating = dtype == "torch.float64" ? at::kDouble : at::kFloat;
    inputs.push_back(at::zeros(shape, dtype == "torch.int64" ? at::kLong : floating));
  }
  return inputs;
}

std::string generate(const std::string& path, std::string text) {
  torch::inductor::AOTIModelPackageLoader model(path);
  std::vector<at::Tensor> inputs = zeros_for(model.get_metadata()["inputs"]);
  if (inputs.empty()) throw std::invalid_argument(path + " was not saved by train_lm.py");
  const at::Generator generator = at::detail::createCPUGenerator(/*seed_val=*/0);

  const std::size_t length = text.size() + kSampledBytes;
  for (std::size_t read = 1; read < length; ++read) {
    at::Tensor& recent = inputs[0];
    recent = recent.roll(-1);
    recent.select(1, -1).fill_(static_cast<unsigned char>(text[read - 1]));
    const at::Tensor probabilities = model.run(inputs)[0];  // which also updates the states
    if (read < text.size()) continue;
    text += static_cast<char>(probabilities.multinomial(1, false, generator).item<int>());
  }
  return text;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3 || *arguments[2] == '\0')
    throw std::invalid_argument("usage: generate MODEL.pt2 PROMPT");
  std::cout << generate(arguments[1], arguments[2]) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
