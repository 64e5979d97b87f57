// The products of the readers' values with the writers', which are the gradients of the products of
// their features. The warps share out the tiles.
#pragma once

#include "cuda/attention/gated/computed/gradients/memory.cuh"
#include "cuda/attention/gated/computed/gradients/piece.cuh"

namespace linattn::cuda::attention::gated::gradients {

template <class R>
class Pairs {
  static constexpr int kPerWarp = ceil_div(R::kPairs, kWarps);

 public:
  template <bool kRounded>
  LINATTN_DEVICE void add(const Piece<R>& piece) {
    for_each_own_tile([&](int n, int i, int j) {
      for_each_index<0, R::kWriters>([&]<int kWriter> {
        const auto written =
            piece.template values<R::kReaders + kWriter, kRounded>(j, Side::kRight);
        for_each_index<0, R::kReaders>([&]<int kReader> {
          add_product(sums_[n][kReader][kWriter],
                      piece.template values<kReader, kRounded>(i, Side::kLeft), written);
        });
      });
    });
  }

  LINATTN_DEVICE void publish(const Problem& problem) const {
    auto& memory = Memory<R>::get();
    for_each_own_tile([&](int n, int i, int j) {
      if (index(n) >= R::kPairs) return;
#pragma unroll
      for (int both = 0; both < R::kReaders * R::kWriters; ++both) {
        const int reader = both / R::kWriters;
        const int writer = both % R::kWriters;
        Floats tile = sums_[n][reader][writer];
        if constexpr (R::kQuotient) {
          const float* biases = memory.biases + i * kTile + channel_at(row_of(0));
          tile = plus(tile, times(RowValues{{biases[0], biases[2]}}));
        }
        if (is_diagonal(n)) {
          if (lane() % 4 == lane() / 8) publish_quads(problem, reader, writer, i, tile);
          tile = Floats::of([&](int e) {
            return channel_at(column_of(e)) < channel_at(row_of(e)) ? tile[e] : 0;
          });
        }
        memory.pairs[reader][writer][pair_index(i, j)].store(tile);
      }
    });
  }

 private:
  // Calls visit(n, readers, writers) on this warp's tiles. Those on the diagonal come first, and
  // then the others row by row. A warp that has one too few repeats the last, which spares it a
  // branch.
  template <class Visit>
  LINATTN_DEVICE static void for_each_own_tile(Visit visit) {
#pragma unroll
    for (int n = 0; n < kPerWarp; ++n) {
      const int digit = 4 * clamped(index(n) - R::kTiles, 0, R::kPairs - R::kTiles - 1);
      const bool is_own = is_diagonal(n);
      visit(n, is_own ? warp() : 0x333221 >> digit & 3, is_own ? warp() : 0x210100 >> digit & 3);
    }
  }
  LINATTN_DEVICE static bool is_diagonal(int n) {
    return n == 0 && (R::kTiles == kWarps || warp() < R::kTiles);
  }
  LINATTN_DEVICE static int index(int n) { return warp() + n * kWarps; }

  // By the lanes whose rows and columns are of the same quad. A token's du . r is beta's gradient.
  LINATTN_DEVICE static void publish_quads(const Problem& problem, int reader, int writer, int i,
                                           const Floats& tile) {
    auto& memory = Memory<R>::get();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = i * kTile + channel_at(row_of(2 * half));
      const ColumnValues quad{{tile[element(half, 0)], tile[element(half, 1)],
                               tile[element(half, 2)], tile[element(half, 3)]}};
      if (token % 4 != 0) memory.quad_pairs[reader][writer][token / 4][token % 4 - 1] = quad;
      const float own = token % 2 == 0 ? quad.x[2 * half] : quad.x[2 * half + 1];
      if (reader < R::kOwnReaders) {
        memory.own_pairs[reader][writer][token] =
            own * memory.scalars[reader][token] * memory.scalars[R::kReaders + writer][token];
      } else if (const Rows& grads = DeltaRule::beta_grads(problem);
                 token < memory.tokens && grads) {
        own_row<float>(grads, memory.batch, memory.head, memory.first_token)[token] = own;
      }
    }
  }

  Floats sums_[kPerWarp][R::kReaders][R::kWriters] = {};
};

}  // namespace linattn::cuda::attention::gated::gradients
