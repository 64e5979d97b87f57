#pragma once

#include <ostream>
#include <vector>

#include "trial.h"

namespace linattn::test {

// Those that the contracts test. Each test program defines it.
std::vector<Backend> backends();

// Compares the results of run(), or of run_steps(), with the reference's.
void expect_within_bounds(const Case& of, const Inputs& inputs, const Results& actual,
                          bool steps = false);

inline void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }

}  // namespace linattn::test
