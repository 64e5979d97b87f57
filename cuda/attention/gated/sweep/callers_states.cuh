// Finds the caller's states that a piece starts from and ends in: in a step rows of the pool, and
// in reverse the states' gradients.
#pragma once

#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class CallersStates {
  static constexpr bool kForward = kSweep == Sweep::kForward;

 public:
  LINATTN_DEVICE CallersStates(const SweepWork& work, const Piece& piece, int head)
      : work_(work), problem_(work.problem), piece_(piece), head_(head) {}

  LINATTN_DEVICE DType dtype() const {
    return kTakesPool<V, kSweep> ? problem_.pool_dtype : DType::kFloat32;
  }
  LINATTN_DEVICE bool values_first() const {
    return kTakesPool<V, kSweep> && problem_.values_first;
  }

  // For a piece that opens its sequence.
  LINATTN_DEVICE HeadState source(StatePart part) const {
    if (in_place()) return work_.pool.first_state(problem_, swept().source, part, head_);
    // Of the output heads that share a state, the first takes its gradient.
    return kForward
               ? HeadState::in(part_of(problem_.initial, part), piece_.sequence, head_)
               : HeadState::owned_in(part_of(problem_.grad.final, part), piece_.sequence, head_);
  }

  // Where the state after the piece goes, if anywhere.
  LINATTN_DEVICE HeadState target(StatePart part) const {
    std::int64_t row = in_place() ? swept().written : piece_.sequence;
    if (!piece_.closes(kSweep)) row = kNoRow;
    if (piece_.pauses) row = piece_.snapshot;
    return HeadState::owned_in(part_of(kForward ? problem_.final : problem_.grad.initial, part),
                               row, head_);
  }

 private:
  LINATTN_DEVICE bool in_place() const { return kTakesPool<V, kSweep> && problem_.in_place; }
  LINATTN_DEVICE const SweptSequence& swept() const { return work_.pool.swept[piece_.sequence]; }

  const SweepWork& work_;
  const Problem& problem_;
  const Piece& piece_;
  const int head_;
};

}  // namespace linattn::cuda::attention::gated
