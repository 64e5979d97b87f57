// A warp's 16 columns of S or dS in float32 registers, and the two products with them. The tiles
// are transposed: their rows are values, and their columns are key channels.
#pragma once

#include <algorithm>

#include "cuda/attention/gated/sweep/strip.cuh"

namespace linattn::cuda::attention::gated {

// Powers of two that bring each row of some tiles into float16's range, and back. Raw float16 keys
// need a float16 partner. No output depends on a later token through these: a state is scaled by
// what it holds, and the writes by those of their chunk, which only later chunks read.
template <bool kIsNeeded>
class RowRanges {
 public:
  template <int kCount>
  LINATTN_DEVICE void include(const Floats (&tiles)[kCount]) {
    if constexpr (kIsNeeded) {
#pragma unroll
      for (int n = 0; n < kCount * kPerLane; ++n) {
        float& largest = largest_.x[n / 2 % 2];
        largest = std::fmax(largest, std::fabs(tiles[n / kPerLane][n % kPerLane]));
      }
    }
  }

  // After the last include().
  LINATTN_DEVICE void settle() {
#pragma unroll
    for (int half = 0; kIsNeeded && half < 2; ++half) {
      constexpr std::uint32_t kOne = 1U << 23;  // in a float's exponent
      const float largest = std::fmax(max_lanes<4>(largest_.x[half]), 0x1p-112F);
      const std::uint32_t exponent = __float_as_uint(largest) & 255 * kOne;
      into.x[half] = __uint_as_float((2 * 127 + 14) * kOne - exponent);
      back.x[half] = __uint_as_float(exponent - 14 * kOne);
    }
  }

  RowValues into = RowValues::all(1);
  RowValues back = RowValues::all(1);

 private:
  RowValues largest_ = {};
};

// One side of a product with the state: the tokens that meet a feature, with kTerms bfloat16 terms
// for the state that they read, or for what they write.
template <Feature kOfFeature, int kOfTerms, class Tokens>
struct Through {
  static constexpr Feature kFeature = kOfFeature;
  static constexpr int kTerms = kOfTerms;
  Tokens& tokens;
  std::remove_const_t<Tokens> odd_sums = {};  // see StateColumns::kTwoSums
};

template <Feature kFeature, int kTerms, class Tokens>
LINATTN_DEVICE Through<kFeature, kTerms, Tokens> through(Tokens& tokens) {
  return {tokens};
}

template <int... kCounts>
inline constexpr int kMost = std::max({kCounts...});

template <class V>
class StateColumns {
  static constexpr bool kInFloat16 = V::kRaw && V::kDType == DType::kFloat16;
  using Term = Halves<kInFloat16 ? DType::kFloat16 : DType::kBFloat16>;

  // Tensor cores cut each product off at the precision of the sum that it enters, and over a long
  // memory that adds up. So writes are summed apart, unless the rule corrects such errors.
  static constexpr bool kSumsFromZero = !V::kErases || kInFloat16;

  // With one tile of tokens, each product of a read would wait for the one before. So the odd tiles
  // of channels are summed apart, where there are registers for that.
  static constexpr bool kTwoSums = V::kTiles == 1 && V::kKeyTiles <= 8;

 public:
  LINATTN_DEVICE explicit StateColumns(int key_dim) : key_dim_(key_dim) {}

  // Sets each strip to its feature times S.
  template <class Chunk, class... Reads>
  LINATTN_DEVICE void read(const Chunk& chunk, Reads... reads) const {
    RowRanges<kInFloat16> ranges;
    ranges.include(tiles);
    ranges.settle();
    ((reads.tokens = {}), ...);
    for_each_key_tile([&](int c) {
      const auto state = split<kMost<Reads::kTerms...>>(times(tiles[c], ranges.into));
      V::for_each_tile([&](int i) {
        (add_product((kTwoSums && c % 2 == 1 ? reads.odd_sums : reads.tokens)[i],
                     state.template leading<Reads::kTerms>(),
                     chunk.template tile<Reads::kFeature>(c, i)),
         ...);
      });
    });
    if (kTwoSums) ((reads.tokens = reads.tokens + reads.odd_sums), ...);
    ((reads.tokens = reads.tokens * ranges.back), ...);
  }

  // S = decay S + each feature^T times its strip.
  template <class Chunk, class... Writes>
  LINATTN_DEVICE void write(const Chunk& chunk, Writes... writes) {
    RowRanges<kInFloat16> ranges;
    (ranges.include(writes.tokens.tiles), ...);
    ranges.settle();
    add_writes(chunk, ranges.back, Rounded<Writes>(writes.tokens * ranges.into)...);
  }

  // Calls visit(c) for the tiles of K padded to a multiple of 64. Without these branches in a wide
  // head, the compiler loads too many operands at once, and spills registers.
  template <class Visit>
  LINATTN_DEVICE void for_each_key_tile(Visit visit) const {
#pragma unroll
    for (int c = 0; c < V::kKeyTiles; ++c) {
      if (!V::kFitsExactly && c >= V::kKeyTiles / 2 && c % 4 == 0 && key_dim_ <= c * kTile) break;
      visit(c);
    }
  }

  Floats tiles[V::kKeyTiles] = {};

 private:
  template <int kTerms>
  LINATTN_DEVICE static Terms<Term, kTerms> split(const Floats& x) {
    if constexpr (kInFloat16) {
      return Terms<Term, kTerms>::from(x);
    } else {
      return split_by_product<kTerms, Side::kLeft>(x);
    }
  }

  template <class Write>
  struct Rounded {
    LINATTN_DEVICE explicit Rounded(const Strip<V::kTiles>& strip) {
      V::for_each_tile([&](int i) { tiles[i] = Terms<Term, Write::kTerms>::from(strip[i]); });
    }
    Terms<Term, Write::kTerms> tiles[V::kTiles];
  };

  template <class Chunk, class... Writes>
  LINATTN_DEVICE void add_writes(const Chunk& chunk, const RowValues& scale,
                                 const Rounded<Writes>&... operands) {
    for_each_key_tile([&](int c) {
      const auto decay = chunk.decay(c);
      Floats sum = kSumsFromZero ? Floats{} : times(tiles[c], decay);
      V::for_each_tile([&](int i) {
        (add_product(sum, operands.tiles[i],
                     chunk.template transposed_tile<Writes::kFeature>(c, i)),
         ...);
      });
      tiles[c] = kSumsFromZero ? plus(times(tiles[c], decay), times(sum, scale)) : sum;
    });
  }

  const int key_dim_;
};

}  // namespace linattn::cuda::attention::gated
