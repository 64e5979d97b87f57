// Divides a call's workspace.
#pragma once

#include <optional>

#include "base/views.h"

namespace linattn::cuda::attention {

// Hands out the workspace. Without memory it only counts bytes, and its Rows point to a
// placeholder. A null pointer is memory too: that of a call which needs none.
class Workspace {
 public:
  explicit Workspace(std::optional<std::byte*> memory) : memory_(memory) {}

  bool only_counts() const { return !memory_.has_value(); }
  std::int64_t bytes() const { return bytes_; }

  // A dense [batch, heads, rows, row_bytes].
  Rows take(std::int64_t batch, int heads, std::int64_t rows, std::int64_t row_bytes) {
    static std::byte placeholder;
    std::byte* const start = memory_.has_value() ? *memory_ + bytes_ : &placeholder;
    bytes_ +=
        round_up<std::int64_t>(greater<std::int64_t>(batch * heads * rows * row_bytes, 1), 256);
    return {start, heads * rows * row_bytes, rows * row_bytes, row_bytes};
  }

 private:
  std::optional<std::byte*> memory_;
  std::int64_t bytes_ = 0;
};

}  // namespace linattn::cuda::attention
