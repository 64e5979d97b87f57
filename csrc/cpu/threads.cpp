#include "cpu/threads.h"

#include <atomic>
#include <span>
#include <vector>

#include "base/portability.h"

namespace linattn::cpu {
namespace {

// A range of tasks, which its owner takes from the front and thieves take from the back. Each
// claims a task in `left_` first, so the two never meet. It has a pair of cache lines to itself.
class alignas(128) Share {
 public:
  void assign(std::int64_t begin, std::int64_t end, Stealing stealing) {
    front_ = begin;
    back_.store(end, std::memory_order_relaxed);
    left_.store(end - begin, std::memory_order_relaxed);
    reserved_ = stealing == Stealing::kEager ? 0 : ceil_div<std::int64_t>(end - begin, 4);
  }

  bool take(std::int64_t& index) {
    if (left_.fetch_sub(1, std::memory_order_relaxed) <= 0) return false;
    index = front_++;
    return true;
  }

  bool steal(std::int64_t& index) {
    for (std::int64_t left = left_.load(std::memory_order_relaxed); left > reserved_;) {
      if (!left_.compare_exchange_weak(left, left - 1, std::memory_order_relaxed)) continue;
      index = back_.fetch_sub(1, std::memory_order_relaxed) - 1;
      return true;
    }
    return false;
  }

 private:
  std::int64_t front_ = 0;
  std::int64_t reserved_ = 0;  // thieves leave this many tasks to the owner
  std::atomic<std::int64_t> back_ = 0;
  std::atomic<std::int64_t> left_ = 0;
};

}  // namespace

class Queue {
 public:
  Queue(std::span<Share> shares, std::size_t own) : shares_(shares), own_(own) {}

  bool take(std::int64_t& index) {
    for (; emptied_ < shares_.size(); ++emptied_) {
      if (emptied_ == 0 ? shares_[own_].take(index)
                        : shares_[(own_ + emptied_) % shares_.size()].steal(index))
        return true;
    }
    return false;
  }

 private:
  std::span<Share> shares_;
  std::size_t own_;
  std::size_t emptied_ = 0;  // the shares, from its own on, that have nothing more for this worker
};

bool take(Queue& queue, std::int64_t& index) { return queue.take(index); }

void share_tasks(const Threads& threads, int workers, std::int64_t tasks,
                 const std::function<void(Queue&)>& worker, Stealing stealing) {
  workers = static_cast<int>(lesser<std::int64_t>(workers, tasks));
  if (workers < 1) return;
  Share only;
  std::vector<Share> several(workers > 1 ? workers : 0);
  const std::span<Share> shares = workers > 1 ? std::span(several) : std::span(&only, 1);
  for (int w = 0; w < workers; ++w)
    shares[w].assign(tasks * w / workers, tasks * (w + 1) / workers, stealing);
  const auto work = [&](int w) {
    Queue queue(shares, w);
    worker(queue);
  };
  workers == 1 ? work(0) : threads.run(workers, work);
}

}  // namespace linattn::cpu
