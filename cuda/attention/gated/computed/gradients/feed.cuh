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

  // A product with a state needs no more terms than the state has. Only the pairs need all.
  LINATTN_INLINE static constexpr int terms_for_states(int role) {
    return lesser(R::terms_of_values(role), R::kStateTerms);
  }

  ValuePlane<R::kSpan> planes[first_plane(R::kRoles)];
  StoredTile<1> states[2][R::kStateTerms][kWarps];

  template <int kRole, int kTerms = R::terms_of_values(kRole)>
  LINATTN_DEVICE Split<kTerms> values(int tile, Side side) const {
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
// (dS, d(out), du). So if the states have remainders, each tile of values comes three times: with
// the first terms of both, and then with the second terms of each in turn.
template <class R, int kBlockBytes>
class Feed {
  using Slots = Ring<sizeof(Piece<R>), (kBlockBytes - sizeof(Memory<R>)) / sizeof(Piece<R>)>;
  static_assert(Slots::kAhead > 0);

 public:
  static constexpr int kBytes = sizeof(Memory<R>) + Slots::kBytes;

  LINATTN_DEVICE explicit Feed(const Work& work)
      : work_(work), ring_(ptx::shared_memory() + sizeof(Memory<R>)) {
#pragma unroll 1
    for (int n = 0; n < Slots::kAhead; ++n) ring_.prime(n, [&](std::byte* slot) { fetch(slot); });
  }

  LINATTN_DEVICE int rounds() const { return key_tiles(work_.problem.key_dim) / kWarps; }
  LINATTN_DEVICE int pieces_in_round() const { return tiles() * passes(); }

  // It is a barrier, and ends the life of the piece before it.
  LINATTN_DEVICE const Piece<R>& next() {
    return *reinterpret_cast<const Piece<R>*>(ring_.next(
        [&](std::byte* slot) { fetch(slot); }, [](std::byte* slot) { split_given_values(slot); }));
  }

  // After a round's last piece: waits for the copies that this thread started before its first.
  LINATTN_DEVICE void wait_for_earlier_copies() const {
    if (pieces_in_round() <= Slots::kAhead) ptx::wait_for_copies<0>();
  }

 private:
  LINATTN_DEVICE int tiles() const { return value_tiles(work_.problem.value_dim); }
  LINATTN_DEVICE int passes() const { return R::kRemainders && work_.forward.states[1] ? 3 : 1; }
  LINATTN_DEVICE static bool has_vector() {
    return 2 * R::kSpan >= kThreads || thread_index() < 2 * R::kSpan;
  }

  // Every second round runs backwards, and so starts with what the L2 cache has seen last.
  LINATTN_DEVICE void fetch(std::byte* slot) {
    if (round_ == rounds()) return;
    auto& piece = *reinterpret_cast<Piece<R>*>(slot);
    const int tile = round_ % 2 == 0 ? tile_ : tiles() - 1 - tile_;
    if (has_vector()) for_each_index<0, R::kRoles>([&]<int kRole> { fetch<kRole>(piece, tile); });
    fetch_states(piece, tile);
    if (R::kRemainders && ++pass_ < passes()) return;
    pass_ = 0;
    if (++tile_ < tiles()) return;
    tile_ = 0;
    ++round_;
  }

  template <int kRole>
  LINATTN_DEVICE void fetch(Piece<R>& piece, int tile) const {
    constexpr bool kIsSaved = R::is_saved(kRole);
    const auto& memory = Memory<R>::get();
    const int row = thread_index() / 2;
    const int token = R::source(R::input_of(kRole), row / kTile * kTile + channel_at(row % kTile));
    const bool is_live = memory.is_live(R::input_of(kRole), token);
    const SpanRows* terms = memory.tensors + Tensors::kValues + 2 * kRole;
#pragma unroll
    for (int term = 0; term < (kIsSaved ? R::kSavedValueTerms : 1); ++term) {
      if (term >= Piece<R>::terms_for_states(kRole) && round_ > 0) break;
      terms[term == 0 ? first_term(R::reads(kRole)) : term].template fetch<kIsSaved>(
          piece.planes[Piece<R>::first_plane(kRole) + term].own_vector(), token,
          tile * 32 + thread_index() % 2 * 16, is_live && (term == 0 || passes() == 1));
    }
  }

  // The copy puts each tile's rows in the order of the values.
  LINATTN_DEVICE void fetch_states(Piece<R>& piece, int tile) const {
    const int value = lane() % kTile;
    const int row = value / 4 * 2 + value / 2 % 2 * 8 + value % 2;
    const int place =
        (tile * rounds() + round_) * kWarps * 512 + (thread_index() - value + row) * 16;
#pragma unroll
    for (int n = 0; n < 2 * R::kStateTerms; ++n) {
      const int which = n / R::kStateTerms;
      const int term = n % R::kStateTerms;
      const SpanRows& from =
          Memory<R>::get().tensors[Tensors::state(which, term + first_term(which == 1))];
      ptx::copy_async(reinterpret_cast<std::byte*>(piece.states[which][term]) + thread_index() * 16,
                      from.address(0, place), from.exists());
    }
  }

  LINATTN_DEVICE int first_term(bool of_reverse) const {
    return R::kRemainders && pass_ == (of_reverse ? 2 : 1) ? 1 : 0;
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

  const Work& work_;
  Slots ring_;
  // Of the next piece to fetch.
  int round_ = 0;
  int tile_ = 0;
  int pass_ = 0;
};

}  // namespace linattn::cuda::attention::gated::gradients
