// How a Problem is cut into independent tasks, for threads and for thread blocks alike.
//
// A task is one output head of one segment of one sequence. When there are too few heads to keep
// the machine busy, sequences are cut into several segments: each segment's state is summed on its
// own, the sums are scanned in a fixed order, and then all segments run side by side.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace linattn {

// Queries sweep forward in time; the gradients of keys and values sweep in reverse.
enum class Sweep : std::uint8_t { kForward, kReverse };

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  LINATTN_INLINE std::int64_t size() const { return end - begin; }

  // The `index`-th piece of `length` tokens; the last ones may be short or empty.
  LINATTN_INLINE Range piece(std::int64_t index, std::int64_t length) const {
    return {lesser(begin + index * length, end), lesser(begin + (index + 1) * length, end)};
  }
};

struct Task {
  std::int64_t sequence = 0;  // the row of the states
  std::int64_t batch = 0;     // the row of the tokens
  int head = 0;
  int segment = 0;
  int segments = 0;  // of this sequence; 0 marks a task with nothing to do
  int pieces = 1;    // that a segment is summed in
  std::int64_t first_entry = 0;
  Range keys;
  Range queries;

  LINATTN_INLINE explicit operator bool() const { return segments != 0; }

  // How many segments the sweep meets before this one.
  LINATTN_INLINE int position(Sweep sweep) const {
    return sweep == Sweep::kForward ? segment : segments - 1 - segment;
  }
  LINATTN_INLINE bool closes(Sweep sweep) const { return position(sweep) == segments - 1; }

  // How many sums the sequence has. No one would read those of a causal sweep's last segment.
  LINATTN_INLINE int sums(bool causal) const {
    return (causal || segments == 1 ? segments - 1 : segments) * pieces;
  }
};

struct Plan {
  std::int64_t key_span = 0;  // tokens in a full segment
  std::int64_t query_span = 0;
  int segments = 1;          // of the longest possible sequence
  int pieces = 1;            // that a segment is summed in, each a task of the summing pass
  std::int64_t slots = 0;    // tasks per head
  std::int64_t entries = 0;  // states per head in the workspace
  StateRows sums;            // the workspace, [entries, heads, ...]

  // With decay, K more numbers per entry: the total log decay of a sum, or what a mark anchors.
  Rows decays;
  std::int64_t mark_span = 0;   // see decay_grad.h
  std::int64_t first_mark = 0;  // the entries from here on are marks

  LINATTN_INLINE bool splits() const { return segments > 1; }
};

// Aims at `wanted_tasks`, with segments of at least `min_span` tokens in multiples of `chunk`.
// It does not read the offsets, which may be on a GPU.
Plan make_plan(const Problem& problem, std::int64_t wanted_tasks, std::int64_t min_span,
               std::int64_t chunk);

std::int64_t sums_bytes(const Problem& problem, const Plan& plan);
void attach_sums(const Problem& problem, Plan& plan, std::byte* workspace);

LINATTN_INLINE std::int64_t task_count(const Problem& problem, const Plan& plan) {
  return plan.slots * problem.heads;
}

// How many marks a row of the batch has room for, beyond those at the starts of sequences.
LINATTN_INLINE std::int64_t inner_marks(const Problem& problem, const Plan& plan) {
  return (problem.key_length - 1) / plan.mark_span;
}

// Offset `n`, kept within the tokens whatever it holds.
LINATTN_INLINE std::int64_t packed_offset(const Problem& problem, std::int64_t n) {
  return clamped<std::int64_t>(problem.offsets[n], 0, problem.key_length);
}

// The tokens that belong to no packed sequence.
LINATTN_INLINE Range packed_tail(const Problem& problem) {
  return {packed_offset(problem, problem.sequences), problem.key_length};
}

// Packed sequence n owns the slots from n + offset / span on, which leaves it at least one for each
// of its segments. Returns the sequence that owns `slot`.
LINATTN_INLINE std::int64_t packed_owner(const Problem& problem, const Plan& plan,
                                         std::int64_t slot) {
  if (!plan.splits()) return slot;
  std::int64_t low = 0;
  std::int64_t high = problem.sequences - 1;
  while (low < high) {
    const std::int64_t middle = (low + high + 1) / 2;
    if (middle + packed_offset(problem, middle) / plan.key_span <= slot) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

LINATTN_INLINE Task locate(const Problem& problem, const Plan& plan, std::int64_t index) {
  const std::int64_t slot = index / problem.heads;
  Task task;
  task.head = static_cast<int>(index % problem.heads);
  task.pieces = plan.pieces;
  Range keys{0, problem.key_length};
  Range queries{0, problem.query_length};
  if (problem.offsets) {
    task.sequence = packed_owner(problem, plan, slot);
    keys.begin = packed_offset(problem, task.sequence);
    keys.end = greater(keys.begin, packed_offset(problem, task.sequence + 1));
    queries = keys;
    const std::int64_t spans_before = plan.splits() ? keys.begin / plan.key_span : 0;
    const std::int64_t segment = slot - task.sequence - spans_before;
    const std::int64_t segments = greater<std::int64_t>(1, ceil_div(keys.size(), plan.key_span));
    if (segment < 0 || segment >= segments) return task;
    task.segment = static_cast<int>(segment);
    task.segments = static_cast<int>(segments);
    // A split sequence has at most twice as many segments as it has whole spans.
    task.first_entry = 2 * spans_before * plan.pieces;
  } else {
    task.sequence = task.batch = slot / plan.segments;
    task.segment = static_cast<int>(slot % plan.segments);
    task.segments = plan.segments;
    task.first_entry = task.sequence * plan.segments * plan.pieces;
  }
  task.keys = keys.piece(task.segment, plan.key_span);
  task.queries = queries.piece(task.segment, plan.query_span);
  return task;
}

}  // namespace linattn
