// A batch is a few groups that go through each stage of a pass together. One small group alone is
// a chain of exp, sum, square root and division that is too long for the processor to overlap.
#pragma once

#include "cpu/norm/kernels.h"
#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::norm::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

struct Batch {
  static constexpr int kMostGroups = 16;

  // As many groups as leave a pass's scratch in the first cache.
  static int capacity(const Problem& problem) {
    return clamped(1024 / problem.group_size, 1, kMostGroups);
  }

  struct Group {
    const std::byte *x, *gate, *grad_out;
    int number;            // within its row
    std::int64_t element;  // its first, in a contiguous result
  };

  int count = 0;
  Group groups[kMostGroups];
};

// Calls pass.run(batch) until it has seen all groups of these rows.
template <class Pass>
void for_each_batch(const Problem& problem, std::int64_t first_row, std::int64_t rows, Pass& pass) {
  const int capacity = Batch::capacity(problem);
  Batch batch;
  Row row = problem.row(first_row);
  std::int64_t element = first_row * problem.channels();
  for (; rows > 0; --rows, problem.advance(row, {{0, 0, 1}})) {
    for (int number = 0; number < problem.groups; ++number, element += problem.group_size) {
      const auto start = [&](const Input& input) LINATTN_LAMBDA {
        return input ? input.at(row, number * problem.group_size) : nullptr;
      };
      batch.groups[batch.count++] = {start(problem.x), start(problem.gate), start(problem.grad.out),
                                     number, element};
      if (batch.count < capacity) continue;
      pass.run(batch);
      batch.count = 0;
    }
  }
  if (batch.count > 0) pass.run(batch);
}

// Calls visit.operator()<Stored>(i, group) for each group, with Stored the C++ type of `dtype`.
template <class T, class Visit>
LINATTN_INLINE void for_each_group(const Batch& batch, DType dtype, Visit visit) {
  with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
    for (int i = 0; i < batch.count; ++i) visit.template operator()<Stored>(i, batch.groups[i]);
  });
}

}  // namespace linattn::cpu::norm::LINATTN_ISA
