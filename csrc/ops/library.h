// Registers operators with torch's dispatcher, for as long as the Library lives. It keeps the
// dispatcher's headers, which take most of the time to compile, out of every file that uses it.
#pragma once

#include <c10/core/DispatchKey.h>

#include <memory>
#include <vector>

#include "ops/run.h"

namespace c10 {
struct IValue;
}

namespace torch {
class Library;
}

namespace linattn::ops {

class Library {
 public:
  // `add` makes the registrations in torch.ops.<name>. The dispatcher's messages name the caller's
  // file as their place.
  Library(const char* name, void (*add)(Library&), const char* file = __builtin_FILE(),
          int line = __builtin_LINE());
  ~Library();

  // The schemas of each one's forms with their Meta, autograd and autocast kernels, and
  // `_tables() -> str` for Python. Once for each name.
  void define(const std::vector<Operator*>& operators);

  // The private operators that have no table, and serve the Python package.
  void define_helpers();

  // A private operator for the CPU alone, which has no gradient and which no graph may hold.
  void define_on_cpu(const char* name, const char* arguments_and_results,
                     std::function<void(std::vector<c10::IValue>&)> run);

  // One device's kernel for all its forms.
  void implement(const Operator& op, c10::DispatchKey device, const Kernel& kernel);

  // Lets autograd ask this device's forward kernels for checkpoints; see Call::saves.
  void save_on(c10::DispatchKey device);

 private:
  const char* name_;
  std::unique_ptr<torch::Library> library_;
};

}  // namespace linattn::ops
