// A slot of the ring in which the values and the states pass through shared memory.
#pragma once

#include "cuda/attention/gated/computed/gradients/roles.cuh"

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
    for (int n = 0; n < R::kRoles; ++n) planes += n < role ? R::terms_of_values(n) : 0;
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

}  // namespace linattn::cuda::attention::gated::gradients
