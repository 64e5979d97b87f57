// Checks of what a tensor holds: MultiheadLinearAttention's of its masks, and any condition that
// Python has computed. As operators they survive tracing, where a comparison in Python would not.
// They wait for a GPU, since an assertion on the device would end the process. They are private,
// but saved models bind to them.
#pragma once

namespace torch {
class Library;
}

namespace linattn::ops {

void define_value_checks(torch::Library& library);

}  // namespace linattn::ops
