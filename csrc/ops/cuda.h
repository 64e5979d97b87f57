// The CUDA back end as the adapter sees it. The emulator's tests run this too, with no stream.
#pragma once

#include "cuda/attention/backend.h"
#include "ops/adapter.h"

namespace linattn::ops {

template <void* (*kCurrentStream)()>
constexpr Backend cuda_backend() {
  return {.attend =
              [](const Problem& problem, std::byte* workspace) {
                cuda::attention::attend(problem, workspace, kCurrentStream());
              },
          .step = [](const Problem& problem) { cuda::attention::step(problem, kCurrentStream()); },
          .workspace_bytes = cuda::attention::workspace_bytes,
          .row_alignment = cuda::attention::kRowAlignment};
}

}  // namespace linattn::ops
