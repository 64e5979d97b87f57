// The roles in which a token's features meet the state, and the tensors that each one needs.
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

#include <initializer_list>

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

// What a block reads and writes, as a table of which each lane of a warp can take one entry.
struct Tensors {
  static constexpr int kInputs = 0;      // by Input
  static constexpr int kInputGrads = 4;  // likewise
  static constexpr int kGates = 8;       // under a decay per channel
  static constexpr int kGateGrads = 9;
  static constexpr int kValues = 10;  // two terms for each role
  static constexpr int kStates = 18;  // three terms of S and then z, and the same of dS
  static constexpr int kCount = 26;

  LINATTN_INLINE static constexpr int state(int which, int term) {
    return kStates + 4 * which + term;
  }

  Rows rows[kCount];
  int row_bytes[kCount] = {};

  template <class R>
  static Tensors of(const Work& work) {
    const Problem& problem = work.problem;
    const Gradients& grad = problem.grad;
    Tensors all;
    const auto add = [&](int first, int bytes, std::initializer_list<Rows> some) {
      for (const Rows& rows : some) {
        if (rows) all.rows[first] = rows, all.row_bytes[first] = bytes;
        ++first;
      }
    };
    const int channels = problem.key_dim;
    const auto& [a, b] = problem.low_rank;
    add(kInputs, 2 * channels, {problem.query, problem.key, a, b});
    add(kInputGrads, 2 * channels, {grad.query, grad.key, grad.low_rank.a, grad.low_rank.b});
    add(kGates, size_of(problem.log_decay.dtype) * channels, {problem.log_decay.rows});
    add(kGateGrads, 4 * channels, {grad.log_decay});
    for (int role = 0; role < R::kRoles; ++role) {
      const auto& saved = (R::reads(role) ? work.reverse : work.forward).values;
      if (R::is_saved(role)) {
        add(kValues + 2 * role, 32 * value_tiles(problem.value_dim), {saved[0], saved[1]});
      } else {
        add(kValues + 2 * role, 2 * problem.value_dim, {role == 0 ? grad.out : problem.value});
      }
    }
    for (int which = 0; which < 2; ++which) {
      const Saved& saved = which == 0 ? work.forward : work.reverse;
      add(state(which, 0), 16, {saved.states[0], saved.states[1], saved.states[2], saved.z});
    }
    return all;
  }
};

}  // namespace linattn::cuda::attention::gated::gradients
