// Work on all rows of a panel at once: eight neighbouring lanes take each row.
#pragma once

#include "cuda/tiles/packs.cuh"

namespace linattn::cuda {

inline constexpr int kTeamLanes = 8;
inline constexpr int kPanelThreads = kPanelRows * kTeamLanes;  // of a block that works on panels

// A lane always takes the same packs of its row, so a team's steps need no barrier between them.
// The whole warp must call the members that sum.
struct RowTeam {
  int row;
  int lane;

  LINATTN_DEVICE static RowTeam mine() {
    const int thread = reread::thread_index();
    return {thread / kTeamLanes, thread % kTeamLanes};
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_pack(int packs, Visit visit) const {
#pragma unroll 1
    for (int p = lane; p < packs; p += kTeamLanes) visit(p);
  }

  // Replaces each pack of the row with change(pack, its number).
  template <class T, class Change>
  LINATTN_DEVICE void update(Panel<T> panel, int packs, Change change) const {
    for_each_pack(packs, [&](int p) {
      const Pack<T> before = panel.pack(row, p);
      panel.pack(row, p) = change(before, p);
    });
  }

  // The sum of all elements of term(0), ..., term(packs - 1).
  template <class Term>
  LINATTN_DEVICE auto sum(int packs, Term term) const {
    decltype(term(0)) partial{};
    for_each_pack(packs, [&](int p) { partial += term(p); });
    return sum_lanes<kTeamLanes>(partial.sum());
  }

  template <class T>
  LINATTN_DEVICE T dot(Panel<T> a, Panel<T> b, int packs) const {
    return sum(packs, [&](int p) { return a.pack(row, p) * b.pack(row, p); });
  }

  template <class T>
  LINATTN_DEVICE T dot(Panel<T> a, Vector<T> b, int packs) const {
    return sum(packs, [&](int p) { return a.pack(row, p) * b.pack(p); });
  }

  // Sums each of the terms over the team, and calls finish(n, total of terms[n]) in one lane. In
  // each round a lane hands half of its terms to another, which takes 14 shuffles in all, not 48.
  template <class T, class Finish>
  LINATTN_DEVICE void sum_each(T (&terms)[kPanelRows], Finish finish) const {
    constexpr int kShare = kPanelRows / kTeamLanes;
#pragma unroll
    for (int step = kTeamLanes / 2; step > 0; step /= 2) {
      const bool upper = (lane & step) != 0;
#pragma unroll
      for (int n = 0; n < kPanelRows / 2; ++n) {
        if (n >= step * kShare) continue;
        const T low = terms[n];
        const T high = terms[n + step * kShare];
        terms[n] = (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, step);
      }
    }
#pragma unroll
    for (int n = 0; n < kShare; ++n) finish(lane * kShare + n, terms[n]);
  }
};

}  // namespace linattn::cuda
