// Sequences of a few tokens, straight on the caller's states: a step's, and those of a short call
// that returns a state.
#pragma once

#include <memory>

#include "attention/stepping.h"
#include "cpu/attention/token_group.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class Step {
 public:
  // A step goes on from `problem.final`; any other call starts that from `problem.initial`.
  Step(const Problem& problem, bool starts_state, bool has_pairs)
      : problem_(problem),
        source_(starts_state ? problem.initial : problem.final),
        dtype_(problem.has_half_pool() ? problem.pool_dtype : kDType),
        kv_shape_(StateShape::of_kv(problem)),
        has_pairs_(has_pairs),
        one_token_(problem, has_pairs) {
    store(z_ + (problem.key_dim - 1) / kLanes<T> * kLanes<T>, Vec<T>{});
  }

  // Runs the tasks, each of which is one state. The next is prefetched during this one's passes.
  void run(Queue& queue) {
    Task tasks[2];
    int now = 0;
    for (bool has_more = take_task(queue, tasks[now]); has_more; now = 1 - now) {
      has_more = take_task(queue, tasks[1 - now]);
      if (tasks[now].rows.is_skipped) {
        clear_outputs(tasks[now]);
      } else {
        advance(tasks[now], has_more ? state_to_prefetch(tasks[1 - now]) : StateMatrix{});
      }
    }
  }

 private:
  static constexpr DType kDType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  // Tokens that read and write the state together. float64 is not worth the instances.
  static constexpr int kGroup = sizeof(T) == 8 ? 1 : PassKind::kMost;

  struct Task {
    std::int64_t sequence = -1;
    int head = 0;            // the first of the output heads that share the state
    std::int64_t batch = 0;  // the row of the tokens
    Range positions;
    PoolRows rows;
  };

  // Passes over the sequences that the chunked kernels run. The queue counts the value heads of all
  // sequences.
  LINATTN_INLINE bool take_task(Queue& queue, Task& task) const {
    for (std::int64_t index = 0; take(queue, index);) {
      const std::int64_t sequence = index * problem_.value.sharing / problem_.heads;
      task.head = static_cast<int>(index * problem_.value.sharing % problem_.heads);
      if (sequence != task.sequence) {
        task.sequence = sequence;
        task.batch = problem_.offsets ? 0 : sequence;
        task.positions = positions_of(problem_, sequence);
        task.rows = rows_of(problem_, sequence);
      }
      if (!problem_.in_place || is_stepped(problem_, task.rows)) return true;
    }
    return false;
  }

  LINATTN_INLINE StateMatrix state_in(const Rows& states, std::int64_t row, int head) const {
    if (!states || row == kNoRow) return {};
    return {states.at(row, head), states.row_stride, dtype_};
  }

  // The state that a task reads first. Absent if it has none, or if it would not stay in the cache.
  LINATTN_INLINE StateMatrix state_to_prefetch(const Task& task) const {
    constexpr std::size_t kMostBytes = 256 << 10;
    if (sizeof(T) * problem_.key_dim * problem_.value_dim > kMostBytes) return {};
    return state_in(source_.kv, task.rows.read, task.head);
  }

  // Whether one pass does all of a sequence's writes, and can do them in half precision.
  LINATTN_INLINE bool rounds_once(const PoolRows& rows) const {
    const bool is_cut = 0 < rows.snapshot_at && rows.snapshot_at < rows.tokens;
    return !is_cut && rows.tokens * (problem_.low_rank ? 2 : 1) <= PassKind::kMost &&
           kv_shape_.width % kHalfPanel == 0;
  }

  LINATTN_INLINE void advance(const Task& task, const StateMatrix& next) {
    const PoolRows& rows = task.rows;
    const int head = task.head;
    StateMatrix kv = state_in(source_.kv, rows.read, head);
    const StateMatrix written = state_in(problem_.final.kv, rows.written, head);
    if (problem_.normalize) copy_state<T>(state_in(source_.z, rows.read, head), z(), z_shape());
    const bool has_snapshot = rows.snapshot != kNoRow;
    const bool can_use_pool = !problem_.has_half_pool() || rounds_once(rows);

    for (std::int64_t done = 0;;) {
      if (has_snapshot && rows.snapshot_at == done) save(kv, rows.snapshot, head);
      if (done == rows.tokens) break;
      const bool snapshot_follows = has_snapshot && rows.snapshot_at > done;
      const std::int64_t end =
          lesser(done + kGroup, snapshot_follows ? rows.snapshot_at : rows.tokens);
      const bool is_last = end == rows.tokens;
      const bool is_kept = written || snapshot_follows || !is_last;
      const auto target = [&] { return written && can_use_pool ? written : scratch(); };
      const StateMatrix to = is_kept ? target() : StateMatrix{};
      if (!kv || (kv.is_half() && (is_kept ? !to.is_half() : !can_use_pool))) {
        const StateMatrix start = target();
        copy_state<T>(kv, start, kv_shape_);
        kv = start;
      }
      const TokenPlace first{task.batch, head, task.positions.begin + done};
      if (run_group(first, static_cast<int>(end - done), {kv, to, is_last ? next : StateMatrix{}}))
        kv = to;
      done = end;
    }
    if (written) save(kv, rows.written, head);
    for (int h = head; problem_.centre && h < head + problem_.value.sharing; ++h)
      std::memset(problem_.centre.at(rows.written, h), 0, problem_.value_dim * sizeof(T));
  }

  LINATTN_INLINE bool run_group(const TokenPlace& first, int count, const SweepStates& states) {
    if constexpr (kGroup > 1) {
      if (count > 1) return run_several(first, count, states);
    }
    return one_token_.run(first, count, states, z_);
  }

  __attribute__((noinline)) bool run_several(TokenPlace first, int count, SweepStates states) {
    if (!group_) group_ = std::make_unique<TokenGroup<T, kGroup>>(problem_, has_pairs_);
    return group_->run(first, count, states, z_);
  }

  // Stores kv, unless it lies there already, and z in a row of the final states.
  LINATTN_INLINE void save(const StateMatrix& kv, std::int64_t row, int head) {
    const StateMatrix to = state_in(problem_.final.kv, row, head);
    if (kv.data != to.data) copy_state<T>(kv, to, kv_shape_);
    if (problem_.normalize) copy_state<T>(z(), state_in(problem_.final.z, row, head), z_shape());
  }

  void clear_outputs(const Task& task) const {
    if (!problem_.pool.needs_outputs()) return;
    for (std::int64_t time = task.positions.begin; time < task.positions.end; ++time) {
      for (int head = task.head; head < task.head + problem_.value.sharing; ++head)
        clear_output(problem_, {task.batch, head, time});
    }
  }

  // Holds kv between groups, if the pool cannot.
  StateMatrix scratch() {
    if (!scratch_) scratch_ = std::make_unique<Matrix<T>>(kv_shape_.rows, kv_shape_.width);
    return {reinterpret_cast<std::byte*>(scratch_->data), scratch_->stride * int{sizeof(T)},
            kDType};
  }

  LINATTN_INLINE StateMatrix z() { return {reinterpret_cast<std::byte*>(z_), 0, kDType}; }
  LINATTN_INLINE StateShape z_shape() const { return {1, problem_.key_dim}; }

  const Problem& problem_;
  const StateRows& source_;
  const DType dtype_;  // of the caller's states
  const StateShape kv_shape_;
  const bool has_pairs_;
  // A step of one token allocates nothing.
  TokenGroup<T, 1> one_token_;
  alignas(kVectorBytes) TokenRow<T> z_;
  std::unique_ptr<TokenGroup<T, kGroup>> group_;
  std::unique_ptr<Matrix<T>> scratch_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
