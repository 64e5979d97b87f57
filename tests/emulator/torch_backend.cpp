// Once loaded, this library sends CPU tensors through the CUDA back end's adapters and its emulated
// kernels. pytest --emulator uses it to run the Python tests on them.
#include "emulator.h"
#include "ops/indices.h"
#include "ops/library.h"
#include "ops/operators.h"

namespace linattn::ops {
namespace {

const Library kEmulatedKernels("linattn", [](Library& library) {
  library.save_on(c10::DispatchKey::CPU);
  for (const Implementation<Cuda>& entry : operators<Cuda>()) {
    library.implement(*entry.op, c10::DispatchKey::CPU, [run = entry.run](Call& call) {
      // Alternate calls take opposite orders, so a result that depends on the order cannot repeat.
      emulator::settings.reverse = !emulator::settings.reverse;
      run_with_checked_indices(run, call, {.stream = nullptr});
    });
  }
});

}  // namespace
}  // namespace linattn::ops
