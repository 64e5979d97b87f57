// The values and the states, which pass through a ring in shared memory once in each round.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"
#include "cuda/attention/gated/computed/gradients/piece.cuh"
#include "cuda/tiles/ring.cuh"

namespace linattn::cuda::attention::gated::gradients {

// Every product takes one operand from the forward sweep (S, V, r) and one from the reverse sweep
// (dS, d(out), du). So if the states have remainders, a round passes over the values three times:
// with the first terms of both, and then with the second terms of each in turn.
template <class R>
class Feed {
  using Slots = Ring<sizeof(Piece<R>), (R::kSharedBytes - sizeof(Memory<R>)) / sizeof(Piece<R>)>;
  static_assert(Slots::kAhead > 0);

 public:
  static constexpr int kBytes = sizeof(Memory<R>) + Slots::kBytes;

  LINATTN_DEVICE Feed(const Problem& problem, const Tensors& tensors)
      : problem_(problem),
        tensors_(tensors),
        ring_(ptx::shared_memory() + sizeof(Memory<R>)),
        is_rounded_(passes() > 1) {
    int slot = 0;
    advance(Slots::kAhead, [&]<bool>(auto fetch) { ring_.prime(slot++, fetch); });
  }

  LINATTN_DEVICE int rounds() const { return key_tiles(problem_.key_dim) / kWarps; }

  // Leaves out the second terms of r and du from here on.
  LINATTN_DEVICE void round_values() { is_rounded_ = true; }

  // Calls visit.operator()<kRounded>(piece) on the next round's pieces, each after a barrier. It
  // also waits for the copies that this thread has started before the call.
  template <class Visit>
  LINATTN_DEVICE void for_each_piece(Visit visit) {
    advance(tiles() * passes(), [&]<bool kRounded>(auto fetch) {
      const std::byte* piece = ring_.next(fetch, [](std::byte* slot) { split_given_values(slot); });
      visit.template operator()<kRounded>(*reinterpret_cast<const Piece<R>*>(piece));
    });
    if (tiles() * passes() <= Slots::kAhead) ptx::wait_for_copies<0>();
  }

 private:
  using Vector = Halves<DType::kBFloat16>;

  // This thread's places in a pass's first tile.
  struct Sources {
    RowPlace values[R::kRoles][2];
    RowPlace states[2][R::kStateTerms];
  };

  LINATTN_DEVICE int tiles() const { return value_tiles(problem_.value_dim); }
  LINATTN_DEVICE int passes() const {
    return R::kRemainders && tensors_.rows[Tensors::state(0, 1)] ? 3 : 1;
  }
  LINATTN_DEVICE static bool has_vector() {
    return 2 * R::kSpan >= kThreads || thread_index() < 2 * R::kSpan;
  }
  // float16 comes as one term, and is split on arrival.
  LINATTN_DEVICE static constexpr int stored_terms(int role) {
    return R::is_saved(role) ? R::kSavedValueTerms : 1;
  }

  // Calls step.operator()<kRounded>(fetch) for that many pieces, where fetch(slot) starts the next
  // one's copies. Every second round runs backwards, and so starts with what the L2 cache has seen
  // last.
  template <class Step>
  LINATTN_DEVICE void advance(int pieces, Step step) {
#pragma unroll 1
    while (pieces > 0) {
      const Sources sources = find_sources();
      const int count = lesser(pieces, tiles() - tile_);
      const int direction = round_ % 2 == 0 ? 1 : -1;
      const bool fetches = round_ < rounds();
      with_constant<R::kRemainders>(is_rounded_, [&]<bool kRounded> {
        int tile = direction > 0 ? tile_ : tiles() - 1 - tile_;
#pragma unroll 1
        for (int n = count; n > 0; --n, tile += direction) {
          step.template operator()<kRounded>([&](std::byte* slot) {
            if (fetches) fetch<kRounded>(sources, tile, *reinterpret_cast<Piece<R>*>(slot));
          });
        }
      });
      pieces -= count;
      tile_ = tile_ + count == tiles() ? 0 : tile_ + count;
      if (tile_ == 0) pass_ = pass_ + 1 == passes() ? 0 : pass_ + 1;
      if (tile_ == 0 && pass_ == 0) ++round_;
    }
  }

  template <bool kRounded>
  LINATTN_DEVICE void fetch(const Sources& sources, int tile, Piece<R>& to) const {
#pragma unroll
    for (int n = 0; n < 2 * R::kStateTerms; ++n) {
      auto* vectors = reinterpret_cast<Vector*>(to.states[n % 2][n / 2]);
      sources.states[n % 2][n / 2].template fetch<true>(tile * rounds() * kThreads * 16,
                                                        vectors[thread_index()]);
    }
    if (!has_vector()) return;
    const auto fetch_roles = [&]<bool kAligned>(bool saved) {
#pragma unroll
      for (int n = 0; n < 2 * R::kRoles; ++n) {
        const int role = n / 2;
        const int term = n % 2;
        if (R::is_saved(role) != saved || term >= (kRounded ? 1 : stored_terms(role))) continue;
        sources.values[role][term].template fetch<kAligned>(
            tile * 32, to.planes[Piece<R>::first_plane(role) + term].own_vector());
      }
    };
    fetch_roles.template operator()<true>(true);
    with_constant(tensors_.values_aligned,
                  [&]<bool kAligned> { fetch_roles.template operator()<kAligned>(false); });
  }

  // The copy of a state's tile puts its rows in the order of the values.
  LINATTN_DEVICE Sources find_sources() const {
    Sources sources;
    const auto& memory = Memory<R>::get();
    const auto first_term = [&](bool of_reverse) {
      return R::kRemainders && pass_ == (of_reverse ? 2 : 1) ? 1 : 0;
    };
    const int row = thread_index() / 2 % R::kSpan;
#pragma unroll
    for (int n = 0; n < 2 * R::kRoles; ++n) {
      const int role = n / 2;
      const int input = R::input_of(role);
      const int token = R::source(input, row / kTile * kTile + channel_at(row % kTile));
      sources.values[role][n % 2] =
          memory.place(tensors_, Tensors::values(role, n % 2 == 0 ? first_term(R::reads(role)) : 1),
                       token, thread_index() % 2 * 16, memory.is_live(input, token));
    }
    const int value = lane() % kTile;
    const int vector = thread_index() - value + value / 4 * 2 + value / 2 % 2 * 8 + value % 2;
#pragma unroll
    for (int n = 0; n < 2 * R::kStateTerms; ++n) {
      sources.states[n % 2][n / 2] =
          memory.place(tensors_, Tensors::state(n % 2, n / 2 + first_term(n % 2 == 1)), 0,
                       (round_ * kThreads + vector) * 16, memory.has_checkpoint[n % 2]);
    }
    return sources;
  }

  // Turns this thread's vectors of float16 into two terms.
  LINATTN_DEVICE static void split_given_values(std::byte* slot) {
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) {
      if (R::kInputTerms == 1 || R::is_saved(role) || !has_vector()) continue;
      auto* planes = reinterpret_cast<Piece<R>*>(slot)->planes + Piece<R>::first_plane(role);
      const auto& bits = planes[0].own_vector().pairs;
      const auto split =
          Split<2>::from(times(typename R::Half{{bits[0], bits[1], bits[2], bits[3]}}));
      planes[0].own_vector() = split.terms[0];
      planes[1].own_vector() = split.terms[1];
    }
  }

  const Problem& problem_;
  const Tensors& tensors_;
  Slots ring_;
  bool is_rounded_;
  // Of the next piece to fetch.
  int round_ = 0;
  int tile_ = 0;
  int pass_ = 0;
};

}  // namespace linattn::cuda::attention::gated::gradients
