// The mode in which a sequence's bits do not depend on the rest of its call. See docs/serving.md.
#pragma once

#include "linattn/export.h"

namespace linattn {

// The mode belongs to the calling thread, as torch's grad mode does.
LINATTN_API bool is_batch_invariant();
LINATTN_API void set_batch_invariant(bool enabled);

// Sets the mode for as long as it lives.
class BatchInvariant {
 public:
  explicit BatchInvariant(bool enabled = true) { set_batch_invariant(enabled); }
  BatchInvariant(const BatchInvariant&) = delete;
  BatchInvariant& operator=(const BatchInvariant&) = delete;
  ~BatchInvariant() { set_batch_invariant(before_); }

 private:
  bool before_ = is_batch_invariant();
};

}  // namespace linattn
