#include "cpu/threads.h"

#include <atomic>

#include "base/portability.h"

namespace linattn::cpu {

class Queue {
 public:
  explicit Queue(std::int64_t count) : count_(count) {}

  bool take(std::int64_t& index) {
    index = next_.fetch_add(1, std::memory_order_relaxed);
    return index < count_;
  }

 private:
  std::int64_t count_;
  std::atomic<std::int64_t> next_ = 0;
};

bool take(Queue& queue, std::int64_t& index) { return queue.take(index); }

void share_tasks(const Threads& threads, int workers, std::int64_t tasks,
                 const std::function<void(Queue&)>& worker) {
  Queue queue(tasks);
  workers = static_cast<int>(lesser<std::int64_t>(workers, tasks));
  if (workers == 1) {
    worker(queue);
  } else if (workers > 1) {
    threads.run(workers, [&] { worker(queue); });
  }
}

}  // namespace linattn::cpu
