// How a Problem is cut into independent tasks, for threads and for thread blocks alike.
//
// A task is one output head of one segment of one sequence. When there are too few heads to keep
// the machine busy, sequences are cut into several segments: each segment's state is summed on its
// own, the sums are scanned in a fixed order, and then all segments run side by side.
//
// Under a rule that erases, a segment takes S to P S + B. B is its sum, and P, its transition, is
// K x K. The scan then multiplies by P, or in reverse by P^T. Only the CPU's kernels can do that.
#pragma once

#include "attention/pass.h"
#include "attention/stepping.h"

namespace linattn::attention {

struct Task {
  std::int64_t sequence = 0;  // the row of the states, but for a pool's
  std::int64_t batch = 0;     // the row of the tokens
  int head = 0;
  int segment = 0;
  int segments = 0;  // of this sequence; 0 marks a task with nothing to do
  int parts = 1;     // that a segment is summed in
  std::int64_t first_entry = 0;
  Range keys;
  Range queries;

  LINATTN_INLINE explicit operator bool() const { return segments != 0; }

  // How many segments the sweep meets before this one.
  LINATTN_INLINE int position(Sweep sweep) const {
    return sweep == Sweep::kForward ? segment : segments - 1 - segment;
  }
  LINATTN_INLINE bool is_last(Sweep sweep) const { return position(sweep) == segments - 1; }

  // How many sums the sequence has. No one would read those of a causal sweep's last segment.
  LINATTN_INLINE int sums(bool causal) const {
    return (causal || segments == 1 ? segments - 1 : segments) * parts;
  }
};

struct Plan {
  Split split;                       // of the keys
  std::int64_t segment_queries = 0;  // in a full segment
  int parts = 1;                     // that a segment is summed in, each a task of the summing pass
  std::int64_t slots = 0;            // tasks per head

  // The workspace is [entries, heads] states: the segments' sums, then the checkpoints.
  std::int64_t sums = 0;
  std::int64_t entries = 0;
  StateRows states;
  // With decay, K more numbers per entry: a sum's total log decay, or a checkpoint's <dS, S>.
  Rows decays;

  // If a rule that erases is split. Both directions' sums are then kept, to be found only once.
  bool has_transitions = false;
  std::int64_t first_reverse_sum = 0;
  Rows transitions;  // after the entries: [..., heads, K, K] for each forward sum

  // After the entries, if the centre moves: [..., heads, 1, V] for each sum, and for each span.
  Rows sum_centres;
  Rows span_centres;

  // For the gradient of log_decay; see decay_grad.h.
  Sweep first_gradient_sweep = Sweep::kForward;
};

// Aims at `wanted_tasks`, with segments of at least `min_length` tokens in multiples of `chunk`.
// It does not read the offsets, which may be on a GPU.
Plan make_plan(const Problem& problem, std::int64_t wanted_tasks, std::int64_t min_length,
               std::int64_t chunk, bool can_use_transitions = false);

std::int64_t workspace_bytes(const Problem& problem, const Plan& plan);
void attach_workspace(const Problem& problem, Plan& plan, std::byte* workspace);

LINATTN_INLINE std::int64_t task_count(const Problem& problem, const Plan& plan) {
  return plan.slots * problem.heads;
}

// A pass that only sums has a task for each part of a segment, or two for a segment's columns.
LINATTN_INLINE std::int64_t task_count(const Problem& problem, const Plan& plan, Pass pass) {
  if (!only_sums(pass)) return task_count(problem, plan);
  return task_count(problem, plan) * (plan.has_transitions ? 2 : plan.parts);
}

// The entry of the first sum that a sweep finds of the task's sequence.
LINATTN_INLINE std::int64_t first_sum(const Plan& plan, const Task& task, Sweep sweep) {
  return task.first_entry + (sweep == Sweep::kReverse ? plan.first_reverse_sum : 0);
}

// The shortest span of spans.h. A value that a decay has forgotten stops spoiling gradients within
// this many tokens, at the price of a checkpoint for each span.
inline constexpr std::int64_t kSpan = 128;

// How many spans a row of the batch has room for, beyond those that open a sequence.
LINATTN_INLINE std::int64_t inner_spans(const Problem& problem) {
  return (problem.key_length - 1) / kSpan;
}

// The shares of D's gradient in a row of the batch: one for each span.
LINATTN_INLINE std::int64_t span_shares(const Problem& problem) {
  return inner_spans(problem) + (problem.offsets ? problem.sequences : 1);
}

// The channel of the decay that acts on element `e` of a workspace entry.
LINATTN_INLINE int decay_channel(const Problem& problem, int e) {
  if (problem.log_decay.width == 1) return 0;
  const int kv_size = problem.key_dim * problem.value_dim;
  return e < kv_size ? e / problem.value_dim : e - kv_size;
}

LINATTN_INLINE Task locate(const Problem& problem, const Plan& plan, std::int64_t index) {
  const Segment segment =
      chunked_part(problem, plan.split.locate(problem.key_sequences(), index / problem.heads),
                   plan.split.length);
  const Range queries =
      problem.offsets || problem.in_place
          ? segment.tokens
          : Range{0, problem.query_length}.slice(segment.index, plan.segment_queries);
  return {.sequence = segment.sequence,
          .batch = segment.batch,
          .head = static_cast<int>(index % problem.heads),
          .segment = segment.index,
          .segments = segment.count,
          .parts = plan.parts,
          .first_entry = segment.first_partial * plan.parts,
          .keys = segment.tokens,
          .queries = queries};
}

}  // namespace linattn::attention
