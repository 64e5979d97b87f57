// A chunk of 16 tokens in shared memory, as the preparing warps leave it for the sweeping warps.
#pragma once

#include "cuda/attention/gated/computed/preparation/token_pairs.cuh"
#include "cuda/attention/gated/sweep/handover.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Feature kFeature>
inline constexpr int kTermsOf = kFeature == Feature::kQueries ? V::kInputTerms : V::kValueTerms;

template <class V>
class Slot {
 public:
  // Tokens by channel tile c.
  template <Feature kFeature>
  LINATTN_DEVICE StoredTile<kTermsOf<V, kFeature>>& tile(int c) {
    if constexpr (kFeature == Feature::kQueries) {
      return queries_[c].tile;
    } else {
      return keys_[kKeyIndex<kFeature>][c].tile;
    }
  }

  // Stores tile n of a group in the layout of token_pairs.cuh. It becomes the left or the right
  // half of both of the group's stored tiles.
  template <Feature kFeature>
  LINATTN_DEVICE void store(int group, int n, const Split<kTermsOf<V, kFeature>>& x) {
    tile<kFeature>(2 * group + group_channel() / kTile)
        .store_blocks(pair_token(), 8 * n + group_channel() % kTile / 2, x);
  }

  // Stores that tile's part of `decays`.
  LINATTN_DEVICE void store_decays(int group, int n, const ColumnValues& columns) {
    struct alignas(8) Two {
      float first, second;
    };
    Two* to = reinterpret_cast<Two*>(decays + group * kGroup + group_channel()) + n;
    if (lane() >= 4) return;
    to[0] = {columns.x[0], columns.x[1]};
    to[2] = {columns.x[2], columns.x[3]};
  }

  Matrices<V> matrices;

  // The whole chunk's, for each channel. They are logs to base 2 until the chunk is complete.
  alignas(16) float decays[V::kKeyTiles * kTile];

 private:
  // Each rule has the first one, two or three of these.
  template <Feature kFeature>
  static constexpr int kKeyIndex = kFeature == Feature::kWriters   ? 0
                                   : kFeature == Feature::kReaders ? 1
                                                                   : 2;

  // A warp stores to two tiles at once, which the padding puts in different banks.
  template <int kTerms>
  struct Padded {
    StoredTile<kTerms> tile;
    std::byte padding[16];
  };

  Padded<V::kInputTerms> queries_[V::kKeyTiles];
  Padded<V::kValueTerms> keys_[V::kKind == Kind::kDplr ? 3 : V::kErases ? 2 : 1][V::kKeyTiles];
};

}  // namespace linattn::cuda::attention::gated
