// Once loaded, this library sends CPU tensors through the CUDA back end's adapter and its emulated
// kernels. pytest --emulator uses it to run the Python tests on them.
#include "emulator.h"
#include "ops/cuda.h"
#include "ops/registration.h"

namespace linattn::ops {
namespace {

void* no_stream() { return nullptr; }

Results run_emulated(Call call) {
  // Alternate calls take opposite orders, so a result that depends on the order cannot repeat.
  emulator::settings.reverse = !emulator::settings.reverse;
  return run_on(cuda_backend<no_stream>(), call);
}

}  // namespace

TORCH_LIBRARY_IMPL(linattn, CPU, m) { implement<run_emulated>(m); }

}  // namespace linattn::ops
