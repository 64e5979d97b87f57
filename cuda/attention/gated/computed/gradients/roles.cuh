// The roles in which a token's features meet the state.
//
// Every rule's gradients are those of readers x and writers y, each with a row of values. A feature
// includes its token's scalars; w is a query's factor times the scale, and n is a key's factor:
//
//                 readers: feature, values              writers: feature, values
//   additive      w q, d(out)                           k, V
//   delta         w q, d(out);  -beta n^2 k, du         beta k, r
//   RWKV-7        w q, d(out);  a, dU                   k, V;  b, U
//
// RWKV-7's a reads the state that the query before it reads, so it takes that token's place. A
// span's first a reads nothing but S, and takes the last place, which is free.
#pragma once

#include "cuda/attention/gated/variant.cuh"
#include "cuda/tiles/shared_tiles.cuh"

namespace linattn::cuda::attention::gated::gradients {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kRoundChannels = kWarps * kTile;

enum Input : std::uint8_t { kQuery, kKey, kA, kB };

// Calls visit.operator()<n>() for each n from kBegin up to kEnd.
template <int kBegin, int kEnd, class Visit>
LINATTN_DEVICE void for_each_index(Visit visit) {
  if constexpr (kBegin < kEnd) {
    visit.template operator()<kBegin>();
    for_each_index<kBegin + 1, kEnd>(visit);
  }
}

// Calls visit.operator()<flag>(). Without kCanBeSet the flag counts as false.
template <bool kCanBeSet = true, class Visit>
LINATTN_DEVICE void with_constant(bool flag, Visit visit) {
  if (kCanBeSet && flag) return visit.template operator()<kCanBeSet>();
  visit.template operator()<false>();
}

// Roles are numbered as in the table, readers first.
template <DType kHalfType, Kind kRuleKind>
struct Roles : Variant<kHalfType, kRuleKind, Operands::kComputed> {
  using Base = Variant<kHalfType, kRuleKind, Operands::kComputed>;
  using Shape = ChunkShape<kRoundChannels, Base::kSpan>;

  static constexpr bool kDplr = kRuleKind == Kind::kDplr;
  static constexpr bool kDelta = kRuleKind == Kind::kDelta;
  static constexpr bool kQuotient = kRuleKind == Kind::kQuotient;
  static constexpr int kTiles = Base::kSpan / kTile;
  static constexpr int kPairs = kTiles * (kTiles + 1) / 2;
  static constexpr int kInputs = kDplr ? 4 : 2;
  static constexpr int kReaders = Base::kErases ? 2 : 1;
  static constexpr int kWriters = kDplr ? 2 : 1;
  static constexpr int kRoles = kReaders + kWriters;
  // The readers that see their own token's write, which the delta rule's keys do not.
  static constexpr int kOwnReaders = kDplr ? 2 : 1;

  // The simplest rule leaves enough registers for a third block on each multiprocessor of an H100.
  static constexpr int kBlocks = Base::kWriteTerms == 1 ? 3 : 2;
  static constexpr int kSharedBytes = kBlocks == 3 ? 75 << 10 : kMostSharedBytes;

  LINATTN_INLINE static constexpr bool reads(int role) { return role < kReaders; }

  LINATTN_INLINE static constexpr int input_of(int role) {
    if (kDplr && role % 2 == 1) return role == 1 ? kA : kB;
    return role == 0 ? kQuery : kKey;
  }

  // Whether the role's values come from a sweep, and not from the caller.
  LINATTN_INLINE static constexpr bool is_saved(int role) {
    return kDplr ? role % 2 == 1 : kDelta && role > 0;
  }
  LINATTN_INLINE static constexpr int terms_of_values(int role) {
    return is_saved(role) ? Base::kSavedValueTerms : Base::kInputTerms;
  }

  // The token whose row of an input stands in `token`'s place.
  LINATTN_INLINE static constexpr int source(int input, int token) {
    return input == kA ? (token + 1) % Base::kSpan : token;
  }
};

}  // namespace linattn::cuda::attention::gated::gradients
