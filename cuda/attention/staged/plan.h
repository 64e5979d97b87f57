// How a call on the staged kernels is cut into slabs, whose records take turns in the workspace.
#pragma once

#include "cuda/attention/staged/work.h"

namespace linattn::cuda::attention::staged {

struct Plan {
  Plan(const Problem& problem, const Device& device);

  std::int64_t slabs() const { return ceil_div(slots, slab_slots); }  // of each group of rows
  std::int64_t workspace_bytes() const { return records_bytes() + carries() * carry_bytes(); }

  // Slab n of the rows from `first_row` on.
  Work slab(const Problem& problem, std::byte* workspace, std::int64_t first_row,
            std::int64_t n) const;

  Format format;
  Layout layout;
  std::int64_t slots;  // of a row
  std::int64_t slab_rows;
  std::int64_t slab_slots;

 private:
  std::int64_t records_bytes() const { return slab_rows * heads_ * slab_slots * layout.bytes; }
  std::int64_t carry_bytes() const { return slab_rows * heads_ * state_bytes_; }
  std::int64_t carries() const;

  bool backward_;
  std::int64_t heads_;
  std::int64_t state_bytes_;
};

// Every pass of a call but the one that clears the tail.
void attend(const Problem& problem, const Device& device, std::byte* workspace,
            cudaStream_t stream);

}  // namespace linattn::cuda::attention::staged
