#include "ops/registration.h"
#include "ops/results.h"

namespace linattn::ops {
namespace {

Results run_meta(Call call) { return allocate_results(call, check(call)); }

}  // namespace

TORCH_LIBRARY_IMPL(linattn, Meta, m) { implement<run_meta>(m); }

}  // namespace linattn::ops
