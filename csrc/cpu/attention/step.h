// Sequences of a few tokens, straight on the caller's states: a step's, and those of a short call
// that returns a state.
#pragma once

#include <limits>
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
        value_heads_(problem.heads / problem.value.sharing),
        states_per_task_(states_per_task(problem)),
        prefetches_(sizeof(T) * problem.key_dim * problem.value_dim <= kMostPrefetched),
        has_pairs_(has_pairs),
        one_token_(problem, has_pairs) {}

  // Runs one state after another. The next is prefetched during this one's passes.
  void run(Queue& queue) {
    Update updates[2];
    int now = 0;
    for (bool has_more = take_update(queue, updates[now]); has_more; now = 1 - now) {
      has_more = take_update(queue, updates[1 - now]);
      if (updates[now].rows.is_skipped) {
        clear_outputs(updates[now]);
      } else {
        advance(updates[now], has_more && prefetches_ ? updates[1 - now].read.data : nullptr);
      }
    }
  }

 private:
  static constexpr DType kDType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  // Tokens that read and write the state together. float64 is not worth the instances.
  static constexpr int kGroup = sizeof(T) == 8 ? 1 : PassKind::kMost;

  static constexpr std::int64_t kNoIndex = std::numeric_limits<std::int64_t>::min();
  // A larger state would not stay in the cache until its turn.
  static constexpr std::size_t kMostPrefetched = 256 << 10;

  // What the call does to one state.
  struct Update {
    std::int64_t first_index = kNoIndex;  // of its sequence's states
    std::int64_t batch = 0;               // the row of the tokens
    Range positions;
    PoolRows rows;
    int head = 0;  // the first of the output heads that share the state
    StateMatrix read;
    StateMatrix written;
  };

  // The next of the states that this worker has taken. They are numbered by sequence and value
  // head.
  LINATTN_INLINE bool take_state(Queue& queue, std::int64_t& index) {
    if (taken_.size() == 0) {
      if (!take(queue, index)) return false;
      taken_ = Range{0, problem_.sequences * value_heads_}.slice(index, states_per_task_);
    }
    index = taken_.begin++;
    return true;
  }

  // Passes over the sequences that the chunked kernels run. `update` is an earlier one, often of
  // the same sequence.
  LINATTN_INLINE bool take_update(Queue& queue, Update& update) {
    for (std::int64_t index = 0; take_state(queue, index);) {
      if (index < update.first_index || index >= update.first_index + value_heads_) {
        const std::int64_t sequence = index / value_heads_;
        update.first_index = sequence * value_heads_;
        update.batch = problem_.offsets ? 0 : sequence;
        update.positions = positions_of(problem_, sequence);
        update.rows = rows_of(problem_, sequence);
      }
      if (problem_.in_place && !is_stepped(problem_, update.rows)) continue;
      update.head = static_cast<int>(index - update.first_index) * problem_.value.sharing;
      update.read = state_in(source_.kv, update.rows.read, update.head);
      update.written = state_in(problem_.final.kv, update.rows.written, update.head);
      return true;
    }
    return false;
  }

  LINATTN_INLINE StateMatrix state_in(const Rows& states, std::int64_t row, int head) const {
    if (!states || row == kNoRow) return {};
    return {row_in(states, {row, head, 0}), states.row_stride, dtype_};
  }

  // Whether one pass does all of a sequence's writes, and can do them in half precision.
  LINATTN_INLINE bool rounds_once(const PoolRows& rows) const {
    const bool is_cut = 0 < rows.snapshot_at && rows.snapshot_at < rows.tokens;
    return !is_cut && rows.tokens * (problem_.low_rank ? 2 : 1) <= PassKind::kMost &&
           kv_shape_.width % kHalfPanel == 0;
  }

  // Runs the tokens in groups, which a snapshot may cut short. `kv` is the state so far: first the
  // row that is read, and after a write the row that is written, or the scratch.
  LINATTN_INLINE void advance(const Update& update, const std::byte* next) {
    const PoolRows& rows = update.rows;
    const int head = update.head;
    const StateMatrix* kv = &update.read;
    const StateMatrix& written = update.written;
    if (problem_.normalize) load_z(rows.read, head);
    const bool has_snapshot = rows.snapshot != kNoRow;
    const bool can_use_pool = !problem_.has_half_pool() || rounds_once(rows);

    for (std::int64_t done = 0;;) {
      if (has_snapshot && rows.snapshot_at == done)
        save(*kv, state_in(problem_.final.kv, rows.snapshot, head), rows.snapshot, head);
      if (done == rows.tokens) break;
      const bool snapshot_follows = has_snapshot && rows.snapshot_at > done;
      const std::int64_t end =
          lesser(done + kGroup, snapshot_follows ? rows.snapshot_at : rows.tokens);
      const bool is_last = end == rows.tokens;
      const bool is_kept = written || snapshot_follows || !is_last;
      const auto target = [&] { return written && can_use_pool ? &written : &scratch(); };
      const StateMatrix* to = is_kept ? target() : nullptr;
      // A group reads a state that exists, and in the dtype that it writes.
      if (!*kv || (kv->is_half() && (is_kept ? !to->is_half() : !can_use_pool))) {
        copy_state<T>(*kv, *target(), kv_shape_);
        kv = target();
      }
      const TokenPlace first{update.batch, head, update.positions.begin + done};
      if (run_group(first, static_cast<int>(end - done), {kv, to, is_last ? next : nullptr}))
        kv = to;
      done = end;
    }
    if (written) save(*kv, written, rows.written, head);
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

  // Stores kv at `to`, unless it lies there already, and z in the same row of the final states.
  LINATTN_INLINE void save(const StateMatrix& kv, const StateMatrix& to, std::int64_t row,
                           int head) {
    if (kv.data != to.data) copy_state<T>(kv, to, kv_shape_);
    if (problem_.normalize) copy_z(z(), state_in(problem_.final.z, row, head));
  }

  // The padding is cleared each time, since another state's decay may have left NaN in it.
  LINATTN_INLINE void load_z(std::int64_t row, int head) {
    store(z_ + (problem_.key_dim - 1) / kLanes<T> * kLanes<T>, Vec<T>{});
    copy_z(state_in(source_.z, row, head), z());
  }

  // The usual case is inline, since a call would take a tenth of a small head's step.
  LINATTN_INLINE void copy_z(const StateMatrix& from, const StateMatrix& to) const {
    if (from && dtype_ == kDType)
      return convert_row<T>(from.row<T>(0), to.row<T>(0), problem_.key_dim);
    copy_state<T>(from, to, {1, problem_.key_dim});
  }

  void clear_outputs(const Update& update) const {
    if (!problem_.pool.needs_outputs()) return;
    for (std::int64_t time = update.positions.begin; time < update.positions.end; ++time) {
      for (int head = update.head; head < update.head + problem_.value.sharing; ++head)
        clear_output(problem_, {update.batch, head, time});
    }
  }

  // Holds kv between groups, if the pool cannot.
  __attribute__((noinline)) const StateMatrix& scratch() {
    if (!memory_) {
      memory_ = std::make_unique<Matrix<T>>(kv_shape_.rows, kv_shape_.width);
      scratch_ = {reinterpret_cast<std::byte*>(memory_->data), memory_->stride * int{sizeof(T)},
                  kDType};
    }
    return scratch_;
  }

  LINATTN_INLINE StateMatrix z() { return {reinterpret_cast<std::byte*>(z_), 0, kDType}; }

  const Problem& problem_;
  const StateRows& source_;
  const DType dtype_;  // of the caller's states
  const StateShape kv_shape_;
  const int value_heads_;
  const int states_per_task_;
  const bool prefetches_;
  const bool has_pairs_;
  Range taken_;
  // A step of one token allocates nothing.
  TokenGroup<T, 1> one_token_;
  alignas(kVectorBytes) TokenRow<T> z_;
  std::unique_ptr<TokenGroup<T, kGroup>> group_;
  std::unique_ptr<Matrix<T>> memory_;
  StateMatrix scratch_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
