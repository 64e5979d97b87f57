// How a preparing warp holds a chunk of 16 tokens, and how it loads them.
//
// A lane's two rows of a tile are a pair of neighbouring tokens, so it relates those two without
// any other lane. The channels come in groups of 32, of which a lane loads eight neighbours. They
// make two tiles: the first has channels 0, 1, 4 and 5 of the eight, and the second the others.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

inline constexpr int kGroup = 2 * kTile;

// The first token of this lane's pair, and its first channel in a group.
LINATTN_DEVICE int pair_token() { return lane() / 4 * 2; }
LINATTN_DEVICE int group_channel() { return lane() % 4 * 8; }

// The element of a tile that holds one of the pair's tokens and one of this lane's four columns.
LINATTN_DEVICE constexpr int element_at(int token, int column) {
  return column % 2 + token * 2 + column / 2 * 4;
}

// One tile of channels. What is absent or ignored is zero.
struct ChannelTile {
  Floats queries;  // phi, without "l2norm"'s factor
  Floats keys;
  Floats a;  // only for RWKV-7
  Floats b;
  Floats log2_decays;
};

// The sums of squares along each token's row, or this lane's share of them.
struct Squares {
  RowValues queries = {};
  RowValues keys = {};
};

// Loads one head's tokens, a group of channels at a time, well before they are used.
template <class V>
class PairLoader {
  static constexpr bool kDplr = V::kKind == Kind::kDplr;

  // Eight channels of both tokens.
  template <int kWords>
  struct alignas(16) Words {
    std::uint32_t x[2][kWords];
  };
  using Inputs = Words<4>;

 public:
  // At the chunk that starts with `token`.
  LINATTN_DEVICE PairLoader(const Problem& problem, std::int64_t batch, int head,
                            std::int64_t token)
      : problem_(problem) {
    std::int64_t bits = problem.key_dim * 2;
    for_each_tensor([&](int n, const Rows& rows, int size) {
      rows_[n] = rows.at(batch, head, token + pair_token()) + group_channel() * size;
      if (n != kGates || has_gates())
        bits |= reinterpret_cast<std::intptr_t>(rows.at(batch, head)) | rows.row_stride;
    });
    is_aligned_ = bits % 16 == 0;
  }

  LINATTN_DEVICE void advance(int tokens) {
    for_each_tensor([&](int n, const Rows& rows, int) { rows_[n] += tokens * rows.row_stride; });
  }

  // Each has a bit for each of the chunk's tokens, which is set if its row is to be loaded.
  LINATTN_DEVICE void select(std::uint32_t queries, std::uint32_t keys) {
    live_queries_ = queries >> pair_token();
    live_keys_ = keys >> pair_token();
  }

  LINATTN_DEVICE void load(int group) { is_aligned_ ? load<true>(group) : load<false>(group); }

  // The group that was loaded last. `token_log2s` are the pair's decays per token.
  LINATTN_DEVICE void take(const RowValues& token_log2s, ChannelTile (&to)[2], Squares& squares) {
    if (has_gates() && gate_size() == 2) widen_gates();
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      to[n].queries = tile_of(inputs_[kQueries], n);
      to[n].keys = tile_of(inputs_[kKeys], n);
      if constexpr (kDplr) {
        to[n].queries = times(to[n].queries, RowValues::all(static_cast<float>(problem_.scale)));
        to[n].a = tile_of(inputs_[kA], n);
        to[n].b = tile_of(inputs_[kB], n);
      }
      to[n].log2_decays = Floats::of([&](int e) {
        const float log = __uint_as_float(gates_.x[e / 2 % 2][2 * n + e % 2 + e / 4 * 4]);
        return log * kLog2E + token_log2s[e];
      });
    }
    if (!kDplr) apply_feature_map(to, squares);
  }

 private:
  enum Tensor : std::uint8_t { kGates, kQueries, kKeys, kA, kB };
  static constexpr int kTensors = kDplr ? 5 : 3;

  LINATTN_DEVICE bool has_gates() const { return problem_.log_decay.width > 1; }
  LINATTN_DEVICE int gate_size() const {
    return problem_.log_decay.dtype == DType::kFloat32 ? 4 : 2;
  }

  // Calls visit(index, rows, bytes in an element).
  template <class Visit>
  LINATTN_DEVICE void for_each_tensor(Visit visit) const {
    visit(kGates, problem_.log_decay.rows, gate_size());
    visit(kQueries, problem_.query, 2);
    visit(kKeys, problem_.key, 2);
    if constexpr (kDplr) {
      visit(kA, problem_.low_rank.a, 2);
      visit(kB, problem_.low_rank.b, 2);
    }
  }

  template <bool kAligned>
  LINATTN_DEVICE void load(int group) {
    // "elu" makes 0 of -inf.
    const float nothing = !kDplr && problem_.feature_map == FeatureMap::kElu ? -INFINITY : 0;
    const int channels = problem_.key_dim - group * kGroup - group_channel();
    for_each_tensor([&](int n, const Rows& rows, int size) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const std::byte* from = rows_[n] + group * kGroup * size + token * rows.row_stride;
        const bool is_live = ((n == kQueries ? live_queries_ : live_keys_) >> token & 1) != 0;
        const int bytes = is_live && (n != kGates || has_gates()) ? lesser(channels, 8) * size : 0;
        if (n == kGates) {
          load_vector<kAligned>(gates_.x[token], from, bytes, 0);
          load_vector<kAligned>(gates_.x[token] + 4, from + 16, bytes - 16, 0);
        } else {
          load_vector<kAligned>(inputs_[n].x[token], from, bytes,
                                pack<V::kDType>(nothing, nothing));
        }
      }
    });
  }

  // Loads 16 bytes, of which those from `bytes` on are not there and become `filling`.
  template <bool kAligned>
  LINATTN_DEVICE static void load_vector(std::uint32_t* to, const std::byte* from, int bytes,
                                         std::uint32_t filling) {
    typename V::Half vector{{filling, filling, filling, filling}};
    if (kAligned) {
      if (bytes > 0) vector = *reinterpret_cast<const typename V::Half*>(from);
    } else {
      // The halves move through the registers, so that the loop stays rolled.
#pragma unroll 1
      for (int byte = 0; byte < 16; byte += 4) {
        const auto* halves = reinterpret_cast<const std::uint16_t*>(from + byte);
        const std::uint32_t low = byte < bytes ? halves[0] : filling >> 16;
        const std::uint32_t high = byte + 2 < bytes ? halves[1] : filling >> 16;
        vector = {{vector.pairs[1], vector.pairs[2], vector.pairs[3], low | high << 16}};
      }
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) to[n] = vector.pairs[n];
  }

  LINATTN_DEVICE void widen_gates() {
#pragma unroll
    for (auto& row : gates_.x) {
#pragma unroll
      for (int n = 7; n >= 0; --n) row[n] = __float_as_uint(unpack<V::kDType>(row[n / 2], n % 2));
    }
  }

  LINATTN_DEVICE static Floats tile_of(const Inputs& inputs, int n) {
    const auto& x = inputs.x;
    return times(typename V::Half{{x[0][n], x[1][n], x[0][n + 2], x[1][n + 2]}});
  }

  LINATTN_DEVICE void apply_feature_map(ChannelTile (&tiles)[2], Squares& squares) const {
    const auto apply = [&](FeatureMap known) {
#pragma unroll
      for (ChannelTile& tile : tiles) {
#pragma unroll
        for (int e = 0; e < kPerLane; ++e) {
          const float query = tile.queries.x[e] = feature<true>(known, tile.queries[e], 1.0F);
          const float key = tile.keys.x[e] = feature<true>(known, tile.keys[e], 1.0F);
          if (known != FeatureMap::kL2Norm) continue;
          squares.queries.x[e / 2 % 2] += query * query;
          squares.keys.x[e / 2 % 2] += key * key;
        }
      }
    };
    if (problem_.feature_map == FeatureMap::kL2Norm) return apply(FeatureMap::kL2Norm);
    if (problem_.feature_map == FeatureMap::kElu) return apply(FeatureMap::kElu);
    if (problem_.feature_map == FeatureMap::kRelu) apply(FeatureMap::kRelu);
  }

  const Problem& problem_;
  const std::byte* rows_[kTensors];
  bool is_aligned_;
  std::uint32_t live_queries_ = 0;  // from the pair's first token on
  std::uint32_t live_keys_ = 0;
  Words<8> gates_;
  Inputs inputs_[kTensors];  // without the gates
};

}  // namespace linattn::cuda::attention::gated
