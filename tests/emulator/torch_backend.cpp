// Once loaded, this library sends CPU tensors through the CUDA back end's adapters and its emulated
// kernels. pytest --emulator uses it to run the Python tests on them.
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include "emulator.h"
#include "ops/indices.h"
#include "ops/library.h"
#include "ops/operators.h"

namespace linattn::ops {
namespace {

// This module links a copy of the machinery, whose mode of batch invariance no one sets. Python
// sets that of the library.
bool is_library_invariant() {
  static void* const function =
      dlsym(dlopen("liblinattn.so", RTLD_LAZY | RTLD_NOLOAD), "_ZN7linattn18is_batch_invariantEv");
  TORCH_CHECK(function != nullptr, "the emulator found no linattn::is_batch_invariant()");
  return reinterpret_cast<bool (*)()>(function)();
}

const Library kEmulatedKernels("linattn", [](Library& library) {
  library.save_on(c10::DispatchKey::CPU);
  for (const Implementation<Cuda>& entry : operators<Cuda>()) {
    library.implement(*entry.op, c10::DispatchKey::CPU, [run = entry.run](Call& call) {
      // Alternate calls take opposite orders, so a result that depends on the order cannot repeat.
      emulator::settings.reverse = !emulator::settings.reverse;
      call.is_invariant = is_library_invariant();
      run_with_checked_indices(run, call, {.stream = nullptr});
    });
  }
});

}  // namespace
}  // namespace linattn::ops
