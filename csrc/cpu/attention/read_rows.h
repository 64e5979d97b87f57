// Copies of the rows that a step's chunked sequences start from.
//
// The segments of a sequence run side by side, and so do the query heads that share a value head.
// One of those tasks may write the sequence's row of the pool before another has read it.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "attention/stepping.h"
#include "cpu/threads.h"

namespace linattn::cpu::attention {

using namespace linattn::attention;

class ReadRowCopies {
 public:
  // Makes the step read from the copies, which have the pool's dtype and layout.
  ReadRowCopies(Problem& problem, const Threads& threads, int workers)
      : copy_of_(problem.sequences, kNoRow) {
    std::vector<std::int64_t> copied;
    for (std::int64_t n = 0; n < problem.sequences; ++n) {
      const PoolRows rows = rows_of(problem, n);
      if (is_stepped(problem, rows) || rows.read == kNoRow) continue;
      copy_of_[n] = std::ssize(copied);
      copied.push_back(rows.read);
    }
    const StateRows pool = problem.initial;
    const int sharing = problem.value.sharing;
    const int heads = problem.heads / sharing;
    const int size = problem.has_half_pool() ? 2 : size_of(state_dtype(problem.dtype));
    const int kv_rows = problem.values_first ? problem.value_dim : problem.key_dim;
    const std::int64_t kv_bytes = std::int64_t{problem.key_dim} * problem.value_dim * size;
    const std::int64_t row_bytes = kv_bytes / kv_rows;
    const std::int64_t head_bytes = kv_bytes + std::int64_t{problem.key_dim} * size;
    memory_ = std::make_unique_for_overwrite<std::byte[]>(copied.size() * heads * head_bytes);
    StateRows copies{{memory_.get(), heads * head_bytes, head_bytes, row_bytes, sharing}, {}};
    if (pool.z) copies.z = {memory_.get() + kv_bytes, heads * head_bytes, head_bytes, 0, sharing};

    share_tasks(threads, workers, std::ssize(copied) * heads, [&](Queue& queue) {
      for (std::int64_t task = 0; take(queue, task);) {
        const std::int64_t copy = task / heads;
        const int head = static_cast<int>(task % heads) * sharing;
        for (int r = 0; r < kv_rows; ++r)
          std::memcpy(copies.kv.at(copy, head, r), pool.kv.at(copied[copy], head, r), row_bytes);
        if (!pool.z) continue;
        std::memcpy(copies.z.at(copy, head), pool.z.at(copied[copy], head), head_bytes - kv_bytes);
      }
    });
    problem.initial = copies;
    problem.pool.read_slots = {copy_of_.data(), 1, /*is_64_bit=*/true};
  }

 private:
  std::vector<std::int64_t> copy_of_;  // each sequence
  std::unique_ptr<std::byte[]> memory_;
};

}  // namespace linattn::cpu::attention
