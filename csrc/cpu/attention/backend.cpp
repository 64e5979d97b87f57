// Plans a call and spreads its passes over threads.
#include "cpu/attention/backend.h"

#include <cstring>
#include <memory>

#include "attention/passes.h"
#include "cpu/attention/kernels.h"
#include "cpu/tiles/sizes.h"

namespace linattn::cpu::attention {
namespace {

// Products of a key and a value channel that are worth waking a thread for.
constexpr std::int64_t kChunkedWorkPerThread = 1 << 18;
constexpr std::int64_t kStepWorkPerThread = 1 << 15;

int worker_count(const Threads& threads, const Problem& problem, std::int64_t tokens,
                 std::int64_t work_per_thread) {
  const std::int64_t work = problem.batch * problem.heads * tokens *
                            greater(problem.key_dim, kChunk) * greater(problem.value_dim, kChunk);
  return static_cast<int>(clamped<std::int64_t>(work / work_per_thread, 1, threads.count));
}

void clear_tail(const Problem& problem) {
  const Range tail = problem.key_sequences().packed_tail();
  for_each_token_result(problem, [&](const Rows& rows, std::size_t bytes) {
    for (int head = 0; head < problem.heads; ++head) {
      for (std::int64_t token = tail.begin; token < tail.end; ++token) {
        std::memset(rows.at(0, head, token), 0, bytes);
      }
    }
  });
}

}  // namespace

void attend(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  constexpr std::int64_t kMinSegment = 128;
  const std::int64_t longest = greater(problem.key_length, problem.query_length);
  const auto tokens = round_up<std::int64_t>(greater<std::int64_t>(longest, 1), kChunk);
  const int workers = worker_count(threads, problem, tokens, kChunkedWorkPerThread);
  Plan plan = make_plan(problem, workers, kMinSegment, kChunk);
  const auto workspace =
      std::make_unique_for_overwrite<std::byte[]>(workspace_bytes(problem, plan));
  attach_workspace(problem, plan, workspace.get());

  run_passes(problem, plan, [&](Pass pass) {
    if (pass == Pass::kClearTail) return clear_tail(problem);
    const auto worker = [&](Queue& queue) { kernels.pass(pass, problem, plan, queue); };
    share_tasks(threads, workers, task_count(problem, plan, pass), std::cref(worker));
  });
}

void step(const Problem& problem, const Threads& threads, const Kernels& kernels) {
  share_tasks(threads, worker_count(threads, problem, 1, kStepWorkPerThread),
              problem.batch * (problem.heads / problem.value.sharing),
              [&](Queue& queue) { kernels.step(problem, queue); });
}

}  // namespace linattn::cpu::attention
