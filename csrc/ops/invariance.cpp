#include "linattn/invariance.h"

namespace linattn {
namespace {

thread_local bool batch_invariant_mode = false;

}  // namespace

bool is_batch_invariant() { return batch_invariant_mode; }

void set_batch_invariant(bool enabled) { batch_invariant_mode = enabled; }

}  // namespace linattn
