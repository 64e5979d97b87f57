#pragma once

#include <ostream>
#include <vector>

#include "trial.h"

namespace linattn::test {

// Those that the contracts test. Each test program defines it.
std::vector<Backend> backends();

inline void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }

}  // namespace linattn::test
