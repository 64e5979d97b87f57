// Runs the TorchScript model that save_model.py wrote. It includes no header of linattn's: linking
// the library is what registers the operators.
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int count, char** arguments) try {
  if (count != 2) throw std::invalid_argument("usage: run_saved MODEL");
  const at::NoGradGuard no_grad;
  torch::jit::Module model = torch::jit::load(arguments[1]);
  const at::Tensor x = model.attr("example_input").toTensor();
  const at::Tensor expected = model.attr("example_output").toTensor();

  const std::int64_t last = x.size(1) - 1;
  const c10::IValue state =
      model.run_method("step", x.narrow(1, 0, last)).toTupleRef().elements()[1];
  const at::Tensor decoded = model.run_method("step_", x.narrow(1, last, 1), state).toTensor();
  const bool same = model.forward({x}).toTensor().allclose(expected, 0, 1e-5) &&
                    decoded.allclose(expected.narrow(1, last, 1), 0, 1e-5);
  std::cout << (same ? "the same output as in Python\n" : "another output than in Python\n");
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
