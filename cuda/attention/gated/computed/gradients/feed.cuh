// The values and the states, which pass through a ring in shared memory once in each round.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"
#include "cuda/tiles/ring.cuh"

namespace linattn::cuda::attention::gated::gradients {

// One term of 16 values, for a span's tokens. The halves of every second four rows are exchanged,
// against bank conflicts.
template <int kTokens>
class ValuePlane {
 public:
  using Vector = Halves<DType::kBFloat16>;

  LINATTN_DEVICE Vector& own_vector() {
    const int row = thread_index() / 2;
    return vectors_[row][thread_index() % 2 ^ row / 4 % 2];
  }

  LINATTN_DEVICE Vector load(int tile, Side side) const {
    const int down = side == Side::kLeft ? lane() / 8 % 2 : lane() / 16;
    const int across = side == Side::kLeft ? lane() / 16 : lane() / 8 % 2;
    Vector loaded;
    ptx::load_matrices(loaded.pairs,
                       &vectors_[tile * kTile + down * 8 + lane() % 8][across ^ lane() / 4 % 2]);
    return side == Side::kLeft ? loaded : swap_middle(loaded);
  }

 private:
  Vector vectors_[kTokens][2];
};

// 16 values of every role, and those columns of a round's channels of S and dS.
template <class R>
struct Piece {
  LINATTN_INLINE static constexpr int first_plane(int role) {
    int planes = 0;
    for (int earlier = 0; earlier < role; ++earlier) planes += R::terms_of_values(earlier);
    return planes;
  }

  ValuePlane<R::kSpan> planes[first_plane(R::kRoles)];
  StoredTile<1> states[2][R::kStateTerms][kWarps];

  // With kRounded, r and du have one term.
  template <int kRole, bool kRounded>
  LINATTN_DEVICE auto values(int tile, Side side) const {
    constexpr int kTerms = kRounded ? 1 : R::terms_of_values(kRole);
    Split<kTerms> split;
#pragma unroll
    for (int term = 0; term < kTerms; ++term)
      split.terms[term] = planes[first_plane(kRole) + term].load(tile, side);
    return split;
  }

  // This warp's channels of S (0) or dS (1), as a left operand.
  LINATTN_DEVICE Split<R::kStateTerms> state(int which) const {
    Split<R::kStateTerms> split;
#pragma unroll
    for (int term = 0; term < R::kStateTerms; ++term)
      split.terms[term] = states[which][term][warp()].load_transposed(Side::kLeft).terms[0];
    return split;
  }
};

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
#pragma unroll 1
    for (int n = 0; n < Slots::kAhead; ++n) ring_.prime(n, [&](std::byte* slot) { fetch(slot); });
  }

  LINATTN_DEVICE int rounds() const { return key_tiles(problem_.key_dim) / kWarps; }

  // Leaves out the second terms of r and du from here on.
  LINATTN_DEVICE void round_values() { is_rounded_ = true; }

  // Calls visit.operator()<kRounded>(piece) on those of the next round, each after a barrier. It
  // also waits for the copies that this thread has started before.
  template <class Visit>
  LINATTN_DEVICE void for_each_piece(Visit visit) {
    sources_ = {};  // so that they take no registers between the rounds
#pragma unroll 1
    for (int n = tiles() * passes(); n > 0; --n) {
      const std::byte* piece = ring_.next([&](std::byte* slot) { fetch(slot); },
                                          [](std::byte* slot) { split_given_values(slot); });
      if (R::kRemainders && is_rounded_) {
        visit.template operator()<R::kRemainders>(*reinterpret_cast<const Piece<R>*>(piece));
      } else {
        visit.template operator()<false>(*reinterpret_cast<const Piece<R>*>(piece));
      }
    }
    if (tiles() * passes() <= Slots::kAhead) ptx::wait_for_copies<0>();
  }

 private:
  using Vector = Halves<DType::kBFloat16>;

  // This thread's places in a pass's first tile.
  struct Sources {
    RowPlace values[R::kRoles][2];
    RowPlace states[2][R::kStateTerms];
    bool are_found = false;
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

  // Every second round runs backwards, and so starts with what the L2 cache has seen last.
  LINATTN_DEVICE void fetch(std::byte* slot) {
    if (round_ == rounds()) return;
    if (!sources_.are_found) find_sources();
    auto& piece = *reinterpret_cast<Piece<R>*>(slot);
    const int tile = round_ % 2 == 0 ? tile_ : tiles() - 1 - tile_;
    if (has_vector())
      with_alignment(tensors_.values_aligned,
                     [&]<bool kAligned> { fetch_values<kAligned>(piece, tile); });
#pragma unroll
    for (int n = 0; n < 2 * R::kStateTerms; ++n) {
      auto* to = reinterpret_cast<Vector*>(piece.states[n % 2][n / 2]);
      sources_.states[n % 2][n / 2].template fetch<true>(tile * rounds() * kThreads * 16,
                                                         to[thread_index()]);
    }
    if (++tile_ < tiles()) return;
    tile_ = 0;
    sources_.are_found = false;
    if (R::kRemainders && ++pass_ < passes()) return;
    pass_ = 0;
    ++round_;
  }

  template <bool kAligned>
  LINATTN_DEVICE void fetch_values(Piece<R>& piece, int tile) const {
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      if (term == 1 && is_rounded_) break;
      for_each_index<0, R::kRoles>([&]<int kRole> {
        if (term >= stored_terms(kRole)) return;
        sources_.values[kRole][term].template fetch<kAligned || R::is_saved(kRole)>(
            tile * 32, piece.planes[Piece<R>::first_plane(kRole) + term].own_vector());
      });
    }
  }

  // The copy of a state's tile puts its rows in the order of the values.
  LINATTN_DEVICE void find_sources() {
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
      sources_.values[role][n % 2] =
          memory.place(tensors_, Tensors::values(role, n % 2 == 0 ? first_term(R::reads(role)) : 1),
                       token, thread_index() % 2 * 16, memory.is_live(input, token));
    }
    const int value = lane() % kTile;
    const int vector = thread_index() - value + value / 4 * 2 + value / 2 % 2 * 8 + value % 2;
#pragma unroll
    for (int n = 0; n < 2 * R::kStateTerms; ++n) {
      sources_.states[n % 2][n / 2] =
          memory.place(tensors_, Tensors::state(n % 2, n / 2 + first_term(n % 2 == 1)), 0,
                       (round_ * kThreads + vector) * 16, memory.has_checkpoint[n % 2]);
    }
    sources_.are_found = true;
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
  Sources sources_;
  bool is_rounded_;
  // Of the next piece to fetch.
  int round_ = 0;
  int tile_ = 0;
  int pass_ = 0;
};

}  // namespace linattn::cuda::attention::gated::gradients
