// MultiheadLinearAttention's checks of its masks. As operators they survive tracing, where a
// comparison in Python would break the graph. They are private, but saved layers bind to them.
#pragma once

namespace torch {
class Library;
}

namespace linattn::ops {

void define_mask_checks(torch::Library& library);

}  // namespace linattn::ops
