// Plans a call and spreads its passes over threads.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "cpu/cpu.h"
#include "cpu/kernels.h"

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

namespace {

// Products of a key and a value channel that are worth waking a thread for.
constexpr std::int64_t kChunkedWorkPerThread = 1 << 18;
constexpr std::int64_t kStepWorkPerThread = 1 << 15;

int worker_count(const Threads& threads, const Problem& problem, std::int64_t tokens,
                 std::int64_t work_per_thread) {
  const std::int64_t work = problem.batch * problem.heads * tokens *
                            std::max(problem.key_dim, kChunk) * std::max(problem.value_dim, kChunk);
  return static_cast<int>(std::clamp<std::int64_t>(work / work_per_thread, 1, threads.count));
}

// A task's result does not depend on the thread that takes it, so results are reproducible.
template <class Worker>
void share(const Threads& threads, int workers, std::int64_t tasks, Worker worker) {
  Queue queue(tasks);
  workers = static_cast<int>(std::min<std::int64_t>(workers, tasks));
  if (workers == 1) {
    worker(queue);
  } else if (workers > 1) {
    const auto work = [&] { worker(queue); };
    threads.run(workers, std::cref(work));
  }
}

void clear_tail(const Problem& problem) {
  const Range tail = packed_tail(problem);
  for_each_token_result(problem, [&](const Rows& rows, std::size_t bytes) {
    for (int head = 0; head < problem.heads; ++head) {
      for (std::int64_t token = tail.begin; token < tail.end; ++token) {
        std::memset(rows.at(0, head, token), 0, bytes);
      }
    }
  });
}

}  // namespace

void attend(const Problem& problem, const Threads& threads, const Isa& isa) {
  constexpr std::int64_t kMinSpan = 128;
  const std::int64_t tokens = round_up<std::int64_t>(
      std::max({problem.key_length, problem.query_length, std::int64_t{1}}), kChunk);
  const int workers = worker_count(threads, problem, tokens, kChunkedWorkPerThread);
  Plan plan = make_plan(problem, workers, kMinSpan, kChunk);
  const auto workspace = std::make_unique_for_overwrite<std::byte[]>(sums_bytes(problem, plan));
  attach_sums(problem, plan, workspace.get());

  run_passes(problem, plan, [&](Pass pass) {
    if (pass == Pass::kClearTail) return clear_tail(problem);
    share(threads, workers, task_count(problem, plan, pass),
          [&](Queue& queue) { isa.kernels->pass(pass, problem, plan, queue); });
  });
}

void step(const Problem& problem, const Threads& threads, const Isa& isa) {
  share(threads, worker_count(threads, problem, 1, kStepWorkPerThread),
        problem.batch * (problem.heads / problem.value.sharing),
        [&](Queue& queue) { isa.kernels->step(problem, queue); });
}

}  // namespace linattn::cpu
