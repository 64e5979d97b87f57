// The tasks of a pass, on any back end.
//
// A task owns a block of queries or of keys, and is the only one to write their results. It goes
// over the other tokens, those that they see or are seen by, in a few runs: the sinks and then the
// window, or the queries of each output head that shares the keys.
#pragma once

#include "base/walks.h"
#include "window/problem.h"

namespace linattn::window {

// Cuts each sequence into blocks of its tokens, and the rows of each state into blocks too.
struct Blocks {
  Split split;
  std::int64_t of_tokens = 0;
  std::int64_t per_state = 0;

  LINATTN_INLINE Blocks(const Sequences& sequences, int size, bool has_tokens,
                        std::int64_t state_rows)
      : split(split_every(size, sequences)),
        of_tokens(has_tokens ? split.slots(sequences) : 0),
        per_state(ceil_div<std::int64_t>(state_rows, size)) {}

  LINATTN_INLINE std::int64_t count(const Sequences& sequences) const {
    return of_tokens + sequences.count * per_state;
  }

  struct Place {
    std::int64_t sequence;
    std::int64_t index;  // among the sequence's blocks of its kind; past all for a spare slot
    bool in_state;
  };

  LINATTN_INLINE Place locate(const Sequences& sequences, std::int64_t block) const {
    if (block >= of_tokens)
      return {(block - of_tokens) / per_state, (block - of_tokens) % per_state, true};
    const Segment segment = split.locate(sequences, block);
    return {segment.sequence, segment.count == 0 ? split.count : segment.index, false};
  }
};

// Tasks are numbered by head, then by part, then by block, so that neighbours share tokens.
struct Tasks {
  Blocks blocks;
  int heads;
  int parts;

  LINATTN_INLINE Tasks(const Problem& problem, Pass pass, int size)
      : blocks(problem.layout.sequences, size, pass != Pass::kSinkGrad,
               rows_in_state(problem.layout, pass)),
        heads(owns_keys(pass) ? problem.heads / problem.group() : problem.heads),
        parts(pass == Pass::kSinkGrad ? problem.grad.sink_parts : 1) {}

  LINATTN_INLINE std::int64_t count(const Problem& problem) const {
    return blocks.count(problem.layout.sequences) * parts * heads;
  }

 private:
  LINATTN_INLINE static std::int64_t rows_in_state(const Layout& layout, Pass pass) {
    if (pass == Pass::kSinkGrad) return layout.sinks;
    return pass == Pass::kKeyGrad && layout.lengths ? layout.window : 0;
  }
};

// A token's operands are those of the scores (its query or key), and those of the values' side
// (d(out) or its value).
enum class Operand : std::uint8_t { kScores, kValues };

template <bool kOwnsKeys>
class Task {
 public:
  LINATTN_INLINE Task(const Problem& problem, Pass pass, const Tasks& tasks, std::int64_t number)
      : Task(problem, pass, tasks, number / tasks.blocks.count(problem.layout.sequences),
             tasks.blocks.locate(problem.layout.sequences,
                                 number % tasks.blocks.count(problem.layout.sequences))) {}

  // A copy of a task that is kept in memory, for which the compiler knows where the problem lies.
  LINATTN_INLINE Task rebound(const Problem& same) const {
    Task copy = *this;
    copy.problem_ = &same;
    copy.history_.rebind(same.layout);
    return copy;
  }

  LINATTN_INLINE const History& history() const { return history_; }
  LINATTN_INLINE int head() const { return head_; }  // the first output head

  // The task's own tokens are numbered from 0. There may be none.
  LINATTN_INLINE int size() const { return size_; }
  LINATTN_INLINE std::int64_t token(int own) const { return first_ + own; }

  LINATTN_INLINE int runs() const { return kOwnsKeys ? problem_->group() : 2; }

  // The other tokens that one of its own meets in a run. Those past the last meet the same as it.
  LINATTN_INLINE Range others(int run, int own) const {
    const std::int64_t at = token(lesser(own, size_ - 1));
    if (!kOwnsKeys) return run == 0 ? history_.sinks_of(at) : history_.window_of(at);
    if (share_ == kNoShare) return history_.queries_of(at);
    return {clamped(history_.first_to_see(at), queries_.begin, queries_.end), queries_.end};
  }
  LINATTN_INLINE Range all_others(int run) const {
    return {others(run, 0).begin, others(run, size_ - 1).end};
  }

  LINATTN_INLINE int width(Operand operand) const { return history_rows(operand).width; }

  LINATTN_INLINE Row own_row(Operand operand, int own) const {
    return kOwnsKeys ? key_row(operand, token(own)) : query_row(operand, head_, token(own));
  }
  LINATTN_INLINE Row other_row(Operand operand, int run, std::int64_t other) const {
    return kOwnsKeys ? query_row(operand, head_ + run, other) : key_row(operand, other);
  }

  // Where a backward pass adds the gradient of own_row().
  LINATTN_INLINE Row own_grad(Operand operand, int own) const {
    const Gradients& grad = problem_->grad;
    const bool is_key = operand == Operand::kScores;
    if (!kOwnsKeys) return {of_query(grad.query, head_, token(own)), problem_->dtype};
    if (share_ == kNoShare) return history_.row(is_key ? grad.key : grad.value, head_, token(own));
    return {(is_key ? grad.sink_key : grad.sink_value).at(share_, head_, token(own)),
            problem_->dtype};
  }

  template <class T = std::byte>
  LINATTN_INLINE T* of_query(const Rows& rows, int head, std::int64_t query) const {
    return rows.at<T>(history_.batch(), head, query);
  }

 private:
  static constexpr std::int64_t kNoShare = -1;

  LINATTN_INLINE Task(const Problem& problem, Pass pass, const Tasks& tasks,
                      std::int64_t head_and_part, const Blocks::Place& place)
      : problem_(&problem),
        history_(problem.layout, place.sequence),
        head_(static_cast<int>(head_and_part / tasks.parts) * (kOwnsKeys ? problem.group() : 1)) {
    const std::int64_t sinks = lesser(problem.layout.sinks, history_.size());
    const std::int64_t held = greater(sinks, history_.held());
    Range all = history_.tokens();
    if (kOwnsKeys && pass == Pass::kSinkGrad) {
      const std::int64_t part = head_and_part % tasks.parts;
      share_ = place.sequence * tasks.parts + part;
      queries_ = all.slice(part, ceil_div<std::int64_t>(all.size(), tasks.parts));
      all = {0, sinks};
    } else if (kOwnsKeys) {
      all = place.in_state ? Range{sinks, held} : Range{held, history_.size()};
    }
    const Range own = all.slice(place.index, tasks.blocks.split.length);
    first_ = own.begin;
    size_ = static_cast<int>(own.size());
  }

  LINATTN_INLINE const HistoryRows& history_rows(Operand operand) const {
    return operand == Operand::kScores ? problem_->key : problem_->value;
  }
  LINATTN_INLINE Row key_row(Operand operand, std::int64_t key) const {
    return history_.row(history_rows(operand), head_, key);
  }
  LINATTN_INLINE Row query_row(Operand operand, int head, std::int64_t query) const {
    const Rows& rows = operand == Operand::kScores ? problem_->query : problem_->grad.out;
    return {of_query(rows, head, query), problem_->dtype};
  }

  const Problem* problem_;
  History history_;
  int head_;
  int size_;
  std::int64_t first_;
  std::int64_t share_ = kNoShare;  // for kSinkGrad: its row of the shares, and its queries
  Range queries_;
};

}  // namespace linattn::window
