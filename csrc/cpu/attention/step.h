// Token by token, in place on the caller's state: the decode step, and calls of a few tokens.
#pragma once

#include "cpu/attention/token.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class Step {
 public:
  // A decode step goes on from `problem.final`; any other call starts that from `problem.initial`.
  Step(const Problem& problem, bool starts_state)
      : problem_(problem), starts_state_(starts_state), token_(problem) {}

  // Runs the tasks, each of which is one state. The next is prefetched during this one's passes.
  void run(Queue& queue) {
    std::int64_t index = 0;
    bool has_more = take(queue, index);
    for (Task next = has_more ? locate(index) : Task{}; has_more;) {
      const Task task = next;
      has_more = take(queue, index);
      if (has_more) next = locate(index);
      advance(task, next);
    }
  }

 private:
  struct Task {
    std::int64_t batch = 0;  // the row of the tokens
    std::int64_t row = 0;    // of the states
    int head = 0;            // the first of the output heads that share the state
    Range tokens;
  };

  // `index` counts the value heads of all sequences.
  Task locate(std::int64_t index) const {
    const std::int64_t sequence = index * problem_.value.sharing / problem_.heads;
    const int head = static_cast<int>(index * problem_.value.sharing % problem_.heads);
    const std::int64_t row = problem_.pool.row_of(sequence);
    if (problem_.offsets) return {0, row, head, problem_.key_sequences().packed_tokens(sequence)};
    return {sequence, row, head, {0, problem_.key_length}};
  }

  void advance(const Task& task, const Task& next) {
    const bool moves = starts_state_ && first_write_moves_kv(task);
    if (starts_state_) start_state(task, moves);
    for (std::int64_t time = task.tokens.begin; time < task.tokens.end; ++time) {
      if (task.row == Pool::kSkipped || problem_.has_zero_output(task.batch, time)) {
        clear_outputs(task, time);
        continue;
      }
      std::byte* to = problem_.final.kv.at(task.row, task.head);
      const std::byte* from =
          moves && time == task.tokens.begin ? problem_.initial.kv.at(task.row, task.head) : to;
      const std::byte* ahead = time + 1 == task.tokens.end ? state_to_prefetch(next) : nullptr;
      T* z = problem_.normalize ? problem_.final.z.at<T>(task.row, task.head) : nullptr;
      token_.attend({task.batch, task.head, time}, {from, to, ahead != nullptr ? ahead : from}, z);
    }
  }

  // The state that a task reads first. Null if it has none, or if it would not stay in the cache.
  const std::byte* state_to_prefetch(const Task& task) const {
    constexpr std::size_t kMostBytes = 256 << 10;
    const Rows& kv = starts_state_ ? problem_.initial.kv : problem_.final.kv;
    const bool fits = sizeof(T) * problem_.key_dim * problem_.value_dim <= kMostBytes;
    return kv && fits && task.row != Pool::kSkipped ? kv.at(task.row, task.head) : nullptr;
  }

  void clear_outputs(const Task& task, std::int64_t time) const {
    for (int head = task.head; head < task.head + problem_.value.sharing; ++head) {
      std::memset(problem_.out.at(task.batch, head, time), 0,
                  std::size_t(problem_.value_dim) * size_of(problem_.dtype));
    }
  }

  // Whether the first token can read the initial kv and write the final one, which saves a copy.
  bool first_write_moves_kv(const Task& task) const {
    return problem_.initial.kv && problem_.initial.kv.row_stride == problem_.final.kv.row_stride &&
           task.tokens.size() > 0 && !problem_.mask.ignores(task.batch, task.tokens.begin);
  }

  // The final state starts as the initial one.
  void start_state(const Task& task, bool skips_kv) const {
    const auto start = [&](const Rows& from, const Rows& to, int rows, int width) {
      const std::int64_t bytes = width * sizeof(T);
      const bool dense = to.row_stride == bytes && (!from || from.row_stride == bytes);
      for (int k = 0; to && k < (dense ? 1 : rows); ++k) {
        const std::size_t count = dense ? rows * bytes : bytes;
        std::byte* row = to.at(task.row, task.head, k);
        from ? std::memcpy(row, from.at(task.row, task.head, k), count)
             : std::memset(row, 0, count);
      }
    };
    if (!skips_kv)
      start(problem_.initial.kv, problem_.final.kv, problem_.key_dim, problem_.value_dim);
    start(problem_.initial.z, problem_.final.z, 1, problem_.key_dim);
    for (int h = task.head; problem_.centre && h < task.head + problem_.value.sharing; ++h)
      std::memset(problem_.centre.at(task.row, h), 0, problem_.value_dim * sizeof(T));
  }

  const Problem& problem_;
  const bool starts_state_;
  Token<T> token_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
