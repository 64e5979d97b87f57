#pragma once

#include "ops/call.h"

namespace linattn::ops {

// Runs `call` through torch's dispatcher as an entry of this signature, and stores the results in
// it.
void dispatch(const Signature& signature, Call& call);

}  // namespace linattn::ops
