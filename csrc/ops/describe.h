#pragma once

#include <string>

#include "ops/signature.h"

namespace linattn::ops {

// The operator's table as a Python literal, from which _core/transforms.py makes its rules.
std::string describe(const Operator& op);

}  // namespace linattn::ops
