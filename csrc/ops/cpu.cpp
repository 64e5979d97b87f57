// Defines torch.ops.linattn, and gives it the CPU kernels.
#include "ops/indices.h"
#include "ops/library.h"
#include "ops/linear.h"
#include "ops/mamba2_step.h"
#include "ops/operators.h"

namespace linattn::ops {
namespace {

const Library kOperatorsAndCpuKernels("linattn", [](Library& library) {
  std::vector<Operator*> all;
  for (const Implementation<Cpu>& entry : operators<Cpu>()) all.push_back(entry.op);
  library.define(all);
  library.define_helpers();
  define_streamed_linear(library);
  define_mamba2_step(library);
  for (const Implementation<Cpu>& entry : operators<Cpu>()) {
    library.implement(*entry.op, c10::DispatchKey::CPU, [run = entry.run](Call& call) {
      refuse_wrong_indices(call);
      run(call, {torch_threads()});
    });
  }
});

}  // namespace
}  // namespace linattn::ops
