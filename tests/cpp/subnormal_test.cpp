// The CPU kernels flush subnormal numbers, which would slow them, and only while they run.
#include <gtest/gtest.h>

#include "contract.h"

namespace linattn::test {
namespace {

TEST(Subnormals, AreFlushedInsideACallAlone) {
  const Case of{.heads = 1, .length = 1, .key_dim = 1, .value_dim = 1};
  Inputs inputs(of);
  inputs.kv.set(0, 1e-40);
  inputs.value.set(0, 0);
  for (const Backend& backend : backends()) {
    for (const auto call : {run, run_steps}) {
      const Results results = call(backend, of, inputs);
      const volatile float tiny = 1e-30F;
      EXPECT_NE(tiny * 1e-10F, 0) << backend.name;
      EXPECT_EQ(results.kv.get(0), 0) << backend.name;
    }
  }
}

}  // namespace
}  // namespace linattn::test
