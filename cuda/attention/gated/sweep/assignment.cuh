// Finds a block's Task. The blocks of a head are neighbours, so they share q and k in the L2 cache.
#pragma once

#include "cuda/attention/gated/sweep/horizon.cuh"
#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

template <Sweep kSweep, bool kSavesOnlyWithQueries>
class Assignment {
  static constexpr bool kForward = kSweep == Sweep::kForward;

 public:
  // Returns false if the block has nothing to do. The whole block calls it.
  LINATTN_DEVICE static bool find(const SweepWork& work, Task& task) {
    const Problem& problem = work.problem;
    const auto parts = static_cast<unsigned>(work.blocks_per_head());
    const auto heads = static_cast<unsigned>(problem.heads);
    const auto part = static_cast<int>(blockIdx.x % parts);
    task.head = static_cast<int>(blockIdx.x / parts % heads);
    task.of_transition = part >= work.state_blocks();
    task.first_tile = (task.of_transition ? part - work.state_blocks() : part) * kSweepingWarps;
    const bool wants_reads = work.results || work.dots || kSavesOnlyWithQueries;
    task.has_queries =
        problem.query && (kForward ? wants_reads && !work.summarises : !task.of_transition);
    const auto index = static_cast<int>(blockIdx.x / parts / heads);
    return work.summarises ? take_stretch(work, index, task) : take_segment(work, index, task);
  }

 private:
  // The cuts that the sweep reaches after these numbers of stretches. Lanes find them side by side.
  template <class... Stretches>
  LINATTN_DEVICE static void find_cuts(const SweepWork& work, Cut (&cuts)[sizeof...(Stretches)],
                                       Stretches... stretches) {
    std::int64_t own = 0;
    int n = 0;
    ((own = lane() == n++ ? stretches : own), ...);
    const Segments& all = work.segments;
    const Cut cut =
        all.cut(work.problem.key_sequences(), kForward ? own : all.count * all.stretches - own);
#pragma unroll
    for (n = 0; n < int{sizeof...(Stretches)}; ++n)
      cuts[n] = {__shfl_sync(~0U, cut.sequence, n), __shfl_sync(~0U, cut.offset, n)};
  }

  // A segment that lacks its carry belongs to the one before it.
  LINATTN_DEVICE static bool take_segment(const SweepWork& work, std::int64_t segment, Task& task) {
    const Segments& all = work.segments;
    const auto lacks_carry = [&](std::int64_t n) {
      return all.have_carries() && n > 0 && n < all.count &&
             *own_row<std::uint8_t>(work.summaries.lacks_carry, 0, task.head,
                                    n * all.stretches - 1) == 1;
    };
    if (lacks_carry(segment)) return false;
    std::int64_t next = segment + 1;
    while (lacks_carry(next)) ++next;
    task.summary = segment * all.stretches - 1;
    Cut cuts[2];
    find_cuts(work, cuts, segment * all.stretches, next * all.stretches);
    task.begin = cuts[kForward ? 0 : 1];
    task.end = cuts[kForward ? 1 : 0];
    return true;
  }

  // Takes the stretch's part of the sequence that crosses the next cut between segments.
  LINATTN_DEVICE static bool take_stretch(const SweepWork& work, int stretch, Task& task) {
    const Problem& problem = work.problem;
    const int per_segment = work.segments.stretches;
    Cut cuts[3];
    find_cuts(work, cuts, stretch, stretch + 1, (stretch / per_segment + 1) * per_segment);
    const Cut target = cuts[2];
    Link link = Link::kUnused;
    if (target.offset > 0) {
      const Range whole = Segments::tokens_of(problem.key_sequences(), target.sequence);
      const std::int64_t all = kForward ? target.offset : whole.size() - target.offset;
      // In tokens of the sequence, from the target.
      const auto distance = [&](const Cut& cut) {
        return cut.sequence == target.sequence ? magnitude(cut.offset - target.offset) : all;
      };
      const std::int64_t near = distance(cuts[1]);
      std::int64_t far = distance(cuts[0]);
      const std::int64_t horizon = Horizon<kSweep>(problem, problem.offsets ? 0 : target.sequence,
                                                   task.head, whole.begin + target.offset)
                                       .within(near < far ? far : 0);
      const bool forgets = horizon != Horizon<kSweep>::kNone;
      if (forgets) far = horizon;
      if (near < far) link = forgets || far == all ? Link::kStarts : Link::kContinues;
      task.begin = {target.sequence, target.offset + (kForward ? -far : near)};
      task.end = {target.sequence, target.offset + (kForward ? -near : far)};
    }
    task.summary = stretch;
    if (!task.of_transition && task.first_tile == 0 && thread_index() == 0)
      *own_row<Link>(work.summaries.links, 0, task.head, stretch) = link;
    return task.of_transition ? link == Link::kContinues : link != Link::kUnused;
  }
};

}  // namespace linattn::cuda::attention::gated
