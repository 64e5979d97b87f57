// Finds a block's Task. The blocks of a head are neighbours, so they share q and k in the L2 cache.
#pragma once

#include "cuda/attention/gated/sweep/horizon.cuh"
#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

// It counts segments and stretches in the order of the sweep.
template <class V, Sweep kSweep>
class Assignment {
  static constexpr bool kForward = kSweep == Sweep::kForward;

 public:
  LINATTN_DEVICE Assignment(const SweepWork& work, Task& task)
      : work_(work), problem_(work.problem), segments_(work.segments), task_(task) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  LINATTN_DEVICE bool find() {
    const auto parts = static_cast<unsigned>(work_.blocks_per_head());
    const auto heads = static_cast<unsigned>(problem_.heads);
    const auto part = static_cast<int>(blockIdx.x % parts);
    const auto index = static_cast<int>(blockIdx.x / parts / heads);
    task_.head = static_cast<int>(blockIdx.x / parts % heads);
    task_.of_transition = part >= work_.state_blocks();
    task_.first_tile =
        (task_.of_transition ? part - work_.state_blocks() : part) * segments_.block_tiles;
    const bool wants_reads = V::kRaw || work_.results || work_.dots || work_.forward.sums;
    task_.has_queries =
        problem_.query && (kForward ? wants_reads && !work_.summarises : !task_.of_transition);
    task_.has_snapshots =
        kTakesPool<V, kSweep> && problem_.pool.snapshot_slots && !work_.summarises;

    // The block's tokens lie between two cuts. A summary also needs the cut that it is for.
    // Lanes 0, 1 and 2 search for one each.
    const int per_segment = segments_.stretches;
    int first = index;
    int last = index + 1;
    if (!work_.summarises) {
      if (lacks_carry(first)) return false;
      while (lacks_carry(last)) ++last;
      first *= per_segment;
      last *= per_segment;
    }
    task_.summary = work_.summarises ? first : first - 1;
    const Cut own = cut_after(lane() == 0   ? first
                              : lane() == 1 ? last
                                            : round_up(last, per_segment));
    if (work_.summarises) return take_stretch(of_lane(own, 0), of_lane(own, 1), of_lane(own, 2));
    task_.begin = of_lane(own, kForward ? 0 : 1);
    task_.end = of_lane(own, kForward ? 1 : 0);
    return task_.pieces() > 0;
  }

 private:
  LINATTN_DEVICE Cut cut_after(std::int64_t stretches) const {
    const Cut cut =
        segments_.cut(problem_.key_sequences(),
                      kForward ? stretches : segments_.count * segments_.stretches - stretches);
    return kTakesPool<V, kSweep> && problem_.in_place ? among_swept(cut) : cut;
  }

  // Turns a cut among all of a step's sequences into one among those that are swept.
  LINATTN_DEVICE Cut among_swept(const Cut& cut) const {
    const std::int64_t* before = work_.pool.swept_before;
    if (segments_.stretch_length == 0) {  // the first segments take one each, or all take several
      const std::int64_t swept = before[problem_.sequences];
      return {lesser(swept, cut.sequence * greater(swept, segments_.count) / segments_.count), 0};
    }
    const Cut inside{before[cut.sequence], cut.offset};
    const Cut next{before[cut.sequence + 1], 0};
    if (inside.sequence == next.sequence) return next;
    return cut.offset < work_.pool.swept[inside.sequence].tokens.size() ? inside : next;
  }

  LINATTN_DEVICE static Cut of_lane(const Cut& own, int lane) {
    return {__shfl_sync(~0U, own.sequence, lane), __shfl_sync(~0U, own.offset, lane)};
  }

  // A segment that lacks its carry belongs to the one before it.
  LINATTN_DEVICE bool lacks_carry(int segment) const {
    return V::kErases && segments_.have_carries() && segment > 0 && segment < segments_.count &&
           *own_row<std::uint8_t>(work_.summaries.lacks_carry, 0, task_.head,
                                  segment * segments_.stretches - 1) == 1;
  }

  // Takes the stretch's part of the sequence that crosses `target`, the next cut between segments.
  LINATTN_DEVICE bool take_stretch(const Cut& from, const Cut& to, const Cut& target) {
    Link link = Link::kUnused;
    if (target.offset > 0) {
      const SequencePart sequence = whole_sequence<V, kSweep>(work_, target.sequence);
      const Range whole = sequence.whole;
      const std::int64_t all = kForward ? target.offset : whole.size() - target.offset;
      // In tokens of the sequence, from the target.
      const auto distance = [&](const Cut& cut) {
        return cut.sequence == target.sequence ? magnitude(cut.offset - target.offset) : all;
      };
      const std::int64_t near = distance(to);
      std::int64_t far = distance(from);
      const Horizon<V, kSweep> horizon(problem_, sequence.batch, task_.head,
                                       whole.begin + target.offset);
      const std::int64_t remembered = horizon.within(near < far ? far : 0);
      const bool forgets = remembered != Horizon<V, kSweep>::kNone;
      if (forgets) far = remembered;
      if (near < far) link = forgets || far == all ? Link::kStarts : Link::kContinues;
      task_.begin = {target.sequence, target.offset + (kForward ? -far : near)};
      task_.end = {target.sequence, target.offset + (kForward ? -near : far)};
    }
    if (!task_.of_transition && task_.first_tile == 0 && thread_index() == 0)
      *own_row<Link>(work_.summaries.links, 0, task_.head, task_.summary) = link;
    return task_.of_transition ? link == Link::kContinues : link != Link::kUnused;
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Segments& segments_;
  Task& task_;
};

}  // namespace linattn::cuda::attention::gated
