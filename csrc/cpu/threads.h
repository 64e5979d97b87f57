// Spreads tasks over the threads that the caller lends.
#pragma once

#include <functional>

#include "cpu/queue.h"

namespace linattn::cpu {

struct Threads {
  int count = 1;
  // Calls work(w) for each w below `workers`, side by side if it can, and returns when all are
  // done. It should give a worker the same thread in every call.
  void (*run)(int workers, const std::function<void(int)>& work) = nullptr;
};

// When a worker that has finished its own share of the tasks takes some of another's.
enum class Stealing : std::uint8_t {
  kEager,  // while any is left: for long or uneven tasks
  // Only while over a quarter of that share is left: for steps, where moving a state to another
  // core's cache takes longer than the task.
  kReluctant,
};

// Runs up to `workers` workers. Each takes a contiguous share of the tasks in ascending order, the
// same share in every call, and then steals from the ends of the others' shares. Results are
// reproducible as long as a task's result does not depend on the worker that takes it.
void share_tasks(const Threads& threads, int workers, std::int64_t tasks,
                 const std::function<void(Queue&)>& worker, Stealing stealing = Stealing::kEager);

}  // namespace linattn::cpu
