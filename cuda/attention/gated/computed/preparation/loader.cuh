// Loads one head's queries, keys and gates per channel, group after group (token_pairs.cuh), and
// turns them into ChannelTiles.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/gated/computed/preparation/ring.cuh"

namespace linattn::cuda::attention::gated {

template <class V>
class PairLoader {
  static constexpr bool kDplr = V::kKind == Kind::kDplr;
  using Vector = typename V::Half;  // 16 bytes

  // A lane loads a vector of each for each token. Gates in float32 fill two.
  enum Part : std::uint8_t { kGates, kMoreGates, kQueries, kKeys, kA, kB };
  enum Need : std::uint8_t { kNeedsMap = 1, kNeedsWidening = 2, kNeedsDecays = 4 };
  static constexpr int kParts = kDplr ? 6 : 4;

 public:
  // RWKV-7 has no registers for a group while it forms products, so it loads between them.
  static constexpr bool kLoadsLate = kDplr;

  // At a group of the chunk that starts with `token`. Raw gates need the ring's ChannelDecays.
  LINATTN_DEVICE PairLoader(const Problem& problem, std::int64_t batch, int head,
                            std::int64_t token, int group)
      : problem_(problem), channel_(group * kGroup) {
    std::int64_t bits = problem.key_dim * 2;
    for_each_tensor([&](int part, const Rows& rows, int size) {
      const std::byte* first = rows.at(batch, head);
      rows_[part] = first + (token + pair_token()) * rows.row_stride + group_channel() * size;
      if (part != kGates || has_gates())
        bits |= reinterpret_cast<std::intptr_t>(first) | rows.row_stride;
    });
    const int needs = (has_map(FeatureMap::kElu) || has_map(FeatureMap::kRelu) ? kNeedsMap : 0) |
                      (has_gates() && gate_size() == 2 ? kNeedsWidening : 0) |
                      (has_raw_channels<V>(problem) ? kNeedsDecays : 0);
    needs_ = __shfl_sync(~0U, needs, 0);  // or the loop would work them out anew from the problem
    whole_channels_ = bits % sizeof(Vector) == 0 ? problem.key_dim : 0;
  }

  LINATTN_DEVICE void move(int tokens, int groups) {
    channel_ += groups * kGroup;
    for_each_tensor(
        [&](int part, const Rows& rows, int) { rows_[part] += tokens * rows.row_stride; });
  }

  // Whether plan() must be called for this group, although the chunk is the same.
  LINATTN_DEVICE bool is_irregular() const {
    return kLoadsLate || channel_ + kGroup > whole_channels_ || clears_each_group_;
  }

  // Decides what to load from this group on, and clears the rest. Unaligned rows are loaded here.
  // Bit n of `live` is for token n's key, and bit 16 + n for its query.
  LINATTN_DEVICE void plan(std::uint32_t live) {
    // form_decays() overwrites what clear() has left for an absent or ignored token.
    clears_each_group_ = needs_decays() && (~live & 0xffff) != 0;
    if (live != ~0U || is_irregular()) clear();
    const int lane = reread::lane();
    const int own_channel = channel_ + group_channel(lane);
    live >>= pair_token(lane);
    const std::uint32_t keys = live & 3;
    const std::uint32_t queries = live >> kTile & 3;
    const std::uint32_t gates = !has_gates()       ? 0
                                : gate_size() == 2 ? keys
                                                   : keys | keys << 2 * kMoreGates;
    wanted_ = gates | queries << 2 * kQueries | keys << 2 * kKeys;
    if (whole_channels_ == 0) load_elements(problem_.key_dim - own_channel);
    if (own_channel >= whole_channels_) wanted_ = 0;
  }

  // Brings the group's channels of the chunk that many tokens on into the L2 cache.
  LINATTN_DEVICE void prefetch(int tokens) const {
    for_each_tensor([&](int part, const Rows& rows, int size) {
      const std::byte* from = rows_[part] + static_cast<unsigned>(channel_ * size);
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        if (wants(part, token)) ptx::prefetch(from + (tokens + token) * rows.row_stride);
      }
    });
  }

  // Starts to load the group, and moves on to the next.
  LINATTN_DEVICE void load() {
    for_each_vector([&](Vector& to, const std::byte* from, bool is_wanted, int, int before) {
      if (is_wanted) to = *reinterpret_cast<const Vector*>(from + before);
    });
    channel_ += kGroup;
  }

  // The group that was loaded last, from its tile `first` on. `token_log2s` are the pair's decays
  // per token.
  template <int kCount>
  LINATTN_DEVICE void take(int first, const RowValues& token_log2s, ChannelTile (&to)[kCount]) {
    if (first == 0 && (needs_ & kNeedsWidening) != 0) widen_gates();
    if (first == 0 && needs_decays()) form_decays();
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const bool is_second = first + n == 1;
      to[n].queries = tile_of(kQueries, is_second);
      to[n].keys = tile_of(kKeys, is_second);
      if constexpr (kDplr) {
        to[n].queries = times(to[n].queries, RowValues::all(static_cast<float>(problem_.scale)));
        to[n].a = tile_of(kA, is_second);
        to[n].b = tile_of(kB, is_second);
      }
      to[n].log2_decays = Floats::of([&](int e) {
        const std::uint32_t* logs = vectors_[kGates + e / 4][e / 2 % 2].pairs + e % 2;
        return __uint_as_float(is_second ? logs[2] : logs[0]) * kLog2E + token_log2s[e];
      });
    }
    if (!kDplr && (needs_ & kNeedsMap) != 0)
      has_map(FeatureMap::kElu) ? apply<FeatureMap::kElu>(to) : apply<FeatureMap::kRelu>(to);
  }

 private:
  LINATTN_DEVICE bool has_map(FeatureMap map) const {
    return !kDplr && problem_.feature_map == map;
  }
  LINATTN_DEVICE bool needs_decays() const {
    return V::kTakesRawGates && (needs_ & kNeedsDecays) != 0;
  }
  LINATTN_DEVICE bool has_gates() const { return kDplr || problem_.log_decay.width > 1; }
  LINATTN_DEVICE int gate_size() const {
    return problem_.log_decay.dtype == DType::kFloat32 ? 4 : 2;
  }

  LINATTN_DEVICE bool wants(int part, int token) const {
    return (wanted_ >> (2 * lesser<int>(part, kKeys) + token) & 1) != 0;
  }

  // Calls visit(part, rows, bytes in an element).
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

  // Calls visit(vector, address, is_wanted, bytes in an element, bytes from there to the vector).
  template <class Visit>
  LINATTN_DEVICE void for_each_vector(Visit visit) {
    for_each_tensor([&](int part, const Rows& rows, int size) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const std::byte* from =
            rows_[part] + static_cast<unsigned>(channel_ * size) + token * rows.row_stride;
        visit(vectors_[part][token], from, wants(part, token), size, 0);
        if (part == kGates)
          visit(vectors_[kMoreGates][token], from, wants(kMoreGates, token), 4, 16);
      }
    });
  }

  // Fills the vectors with what the feature map, or the raw decay, makes 0 of.
  LINATTN_DEVICE void clear() {
    const float nothing = has_map(FeatureMap::kElu) ? -INFINITY : 0;
    const std::uint32_t no_gates = !needs_decays()    ? 0
                                   : gate_size() == 2 ? pack<V::kDType>(-INFINITY, -INFINITY)
                                                      : __float_as_uint(-INFINITY);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const std::uint32_t pair = part < kQueries ? no_gates : pack<V::kDType>(nothing, nothing);
      vectors_[part][0] = vectors_[part][1] = {{pair, pair, pair, pair}};
    }
  }

  // Loads as many of this lane's `channels` as the group has. A vector's words rotate through its
  // first register, so that the loop stays rolled.
  LINATTN_DEVICE void load_elements(int channels) {
#pragma unroll 1
    for (int byte = 0; byte < 16; byte += 4) {
      for_each_vector([&](Vector& to, const std::byte* from, bool is_wanted, int size, int before) {
        const auto* halves = reinterpret_cast<const std::uint16_t*>(from + before + byte);
        const int bytes = is_wanted ? channels * size - before - byte : 0;
        const std::uint32_t low = bytes > 0 ? halves[0] : to.pairs[0] & 0xffff;
        const std::uint32_t high = bytes > 2 ? halves[1] : to.pairs[0] >> 16;
        to = {{to.pairs[1], to.pairs[2], to.pairs[3], low | high << 16}};
      });
    }
  }

  LINATTN_DEVICE void widen_gates() {
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const Vector halves = vectors_[kGates][token];
#pragma unroll
      for (int n = 0; n < kPerLane; ++n)
        vectors_[kGates + n / 4][token].pairs[n % 4] = __float_as_uint(halves[n]);
    }
  }

  // Turns the raw gates of the group that was loaded last, in float32, into log decays.
  LINATTN_DEVICE void form_decays() {
    const auto bits = [&](int token, int n) -> std::uint32_t& {
      return vectors_[kGates + n / 4][token].pairs[n % 4];
    };
    Floats rows[2];
#pragma unroll
    for (int token = 0; token < 2; ++token)
      rows[token] = Floats::of([&](int n) { return __uint_as_float(bits(token, n)); });
    RingFor<V>::get().raw_decays.apply(problem_.raw_gates,
                                       channel_ - kGroup + group_channel(reread::lane()), rows);
#pragma unroll
    for (int n = 0; n < 2 * kPerLane; ++n) bits(n % 2, n / 2) = __float_as_uint(rows[n % 2][n / 2]);
  }

  LINATTN_DEVICE Floats tile_of(Part part, bool is_second) const {
    typename V::Half tile;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const std::uint32_t* pairs = vectors_[part][n % 2].pairs + n / 2 * 2;
      tile.pairs[n] = is_second ? pairs[1] : pairs[0];
    }
    return times(tile);
  }

  template <FeatureMap kMap, int kCount>
  LINATTN_DEVICE static void apply(ChannelTile (&tiles)[kCount]) {
#pragma unroll
    for (ChannelTile& tile : tiles) {
      tile.queries = Floats::of([&](int e) { return feature<true>(kMap, tile.queries[e], 1.0F); });
      tile.keys = Floats::of([&](int e) { return feature<true>(kMap, tile.keys[e], 1.0F); });
    }
  }

  const Problem& problem_;
  const std::byte* rows_[kParts] = {};  // this lane's place in the pair's first token
  int channel_;                         // the group's first
  int needs_ = 0;
  bool clears_each_group_ = false;
  int whole_channels_ = 0;    // that can be loaded as vectors
  std::uint32_t wanted_ = 0;  // two bits for each part up to the keys
  Vector vectors_[kParts][2] = {};
};

}  // namespace linattn::cuda::attention::gated
