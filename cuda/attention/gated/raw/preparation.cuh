// What the preparing warps make of one chunk's raw q and k: the triangles and the scalars.
//
// Only the norms of rows occur, and they are the diagonals of products that the same warp forms. So
// the four warps exchange nothing:
//
//            delta rule                        additive rule
//   warp 0   keys 0                            keys 0, and P(0, 0)
//   warp 1   keys 1, and the chunk's decay     the same, and the gates
//   warp 2   L(1, 0) and P(0, 0)               P(1, 0)
//   warp 3   P(1, 0), P(1, 1), and the gates   P(1, 1)
//
// The numbers are tiles of tokens. The gates are those of the next chunk; see pipeline.cuh.
#pragma once

#include "cuda/attention/gated/sweep/handover.cuh"
#include "cuda/attention/gated/token_gates.cuh"
#include "cuda/tiles/shared_tiles.cuh"

namespace linattn::cuda::attention::gated {

template <class V>
struct RawTokens {
  using Rows = HalfChunk<V::kDType, ChunkShape<V::kKeyTiles * kTile, V::kChunk>>;
  Rows queries;
  Rows keys;
};

template <class V>
struct ChunkGates {
  TokenScalars<V::kChunk> log2_decays;  // since the chunk's start, with the token's own gate
  TokenScalars<V::kChunk> betas;
  // Under the additive rule: the weights of a token's own pairs, and the factor of its output.
  TokenScalars<V::kChunk> own;
  TokenScalars<V::kChunk> reads;
};

template <class V>
struct RawMatrices : Matrices<V> {
  float decay;  // of the whole chunk
};

// Some tokens' rows of Saved::tokens. There are none unless this block saves them.
struct SavedTokens {
  SavedToken* first = nullptr;
  int tokens = 0;

  LINATTN_DEVICE SavedTokens from(int offset) const { return {first + offset, tokens - offset}; }

  // Each lane has one token's. A later store_norms() replaces the factors.
  LINATTN_DEVICE void store_gates(const SavedToken& own, int chunk) const {
    if (lane() < lesser(tokens, chunk)) first[lane()] = own;
  }

  // `which` is 0 for queries and 1 for keys.
  LINATTN_DEVICE void store_norms(int which, int tile, const RowValues& norms) const {
    const int row = tile * kTile + row_of(2 * (lane() % 2));
    const float norm = lane() % 2 == 0 ? norms.x[0] : norms.x[1];
    if (lane() % 4 < 2 && row < tokens) first[row].factors[which] = norm;
  }
};

template <class V, Sweep kSweep>
class RawPreparation {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  // Whether beta goes with a write. In reverse the delta rule needs du, so it comes after that.
  static constexpr bool kWeighsWrites = kForward || !V::kErases;
  using Half = typename V::Half;

 public:
  LINATTN_DEVICE RawPreparation(const Problem& problem, RawTokens<V>& tokens, ChunkGates<V>& gates,
                                RawMatrices<V>& to, const SavedTokens& saved)
      : problem_(problem),
        tokens_(tokens),
        gates_(gates),
        to_(to),
        saved_(saved),
        has_norms_(problem.feature_map == FeatureMap::kL2Norm) {}

  // What belongs to the whole chunk, and each token's decay until its end.
  LINATTN_DEVICE void prepare_writes(std::uint32_t live_keys) {
    const float total = gates_.log2_decays[V::kChunk - 1];
    const float decay = chunk_decay(total);
    if (lane() == 0) {
      to_.decay = decay;
      to_.live_keys = live_keys;
    }
    if (lane() >= V::kChunk) return;
    to_.key_writes[lane()] =
        ptx::exp2(total - gates_.log2_decays[lane()]) * (kWeighsWrites ? gates_.betas[lane()] : 1);
  }

  // The scalars of tile i's keys, and the inverse of that tile of I + L. Returns the keys' products
  // with each other.
  LINATTN_DEVICE Floats prepare_keys(int i, InversionScratch& scratch) {
    Floats own = {};
    if (V::kErases || has_norms_) {
      for_each_channel_tile([&](int c) {
        const Half keys = tokens_.keys.tile(i, c, Side::kLeft);
        add_product(own, keys, keys);
      });
    }
    const RowValues norms = inverse_norms(own);
    if (!kForward && has_norms_) saved_.store_norms(1, i, norms);
    to_.value_scales.store(i, with_reverse_betas(i, norms));
    if constexpr (V::kErases) {
      const RowValues factors = with_reverse_betas(i, norms * norms);
      to_.key_reads.store(i, RowValues::all(-1) * factors * since_start(i));
      store_inverse(to_.triangles[kSolver][pair_index(i, i)], weigh(own, factors, i, i, 0),
                    scratch);
    }
    return own;
  }

  // kCount tiles of P from (i, first) on, and with the diagonal's the scalars of tile i's queries.
  // With `of_keys` it is the tile of -L below the diagonal instead.
  template <int kCount = 1>
  LINATTN_DEVICE void prepare_pairs(bool of_keys, int i, int first) {
    auto& rows = of_keys ? tokens_.keys : tokens_.queries;
    Floats products[kCount] = {};
    Floats own = {};
    const auto multiply = [&](bool with_own) {
      for_each_channel_tile([&](int c) {
        const Half readers = rows.tile(i, c, Side::kLeft);
#pragma unroll
        for (int n = 0; n < kCount; ++n)
          add_product(products[n], readers, tokens_.keys.tile(first + n, c, Side::kRight));
        if (with_own) add_product(own, readers, readers);
      });
    };
    V::kErases || has_norms_ ? multiply(true) : multiply(false);
    const RowValues norms = inverse_norms(own);
    RowValues factors = of_keys ? RowValues::all(-1) * with_reverse_betas(1, norms * norms)
                                : RowValues::all(static_cast<float>(problem_.scale)) * norms;
    if (!V::kErases) factors = factors * gates_.reads.rows(i);
    if (!kForward && has_norms_ && first + kCount > i) saved_.store_norms(0, i, norms);
    if (first + kCount > i) to_.query_reads.store(i, factors * since_start(i));
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      to_.triangles[of_keys ? kSolver : kScores][pair_index(i, first + n)].store(
          weigh(products[n], factors, i, first + n, 1));
    }
  }

 private:
  template <class Visit>
  LINATTN_DEVICE static void for_each_channel_tile(Visit visit) {
#pragma unroll
    for (int c = 0; c < V::kKeyTiles; ++c) visit(c);
  }

  // Of the rows whose products with each other these are.
  LINATTN_DEVICE RowValues inverse_norms(const Floats& products) const {
    if (!has_norms_) return RowValues::all(1);
    const RowValues squares = RowValues::diagonal_of(products);
    return {{inverse_norm(squares.x[0]), inverse_norm(squares.x[1])}};
  }

  LINATTN_DEVICE RowValues with_reverse_betas(int i, const RowValues& factors) const {
    return kWeighsWrites ? factors : factors * gates_.betas.rows(i);
  }

  LINATTN_DEVICE RowValues since_start(int i) const {
    const RowValues logs = gates_.log2_decays.rows(i);
    return {{ptx::exp2(logs.x[0]), ptx::exp2(logs.x[1])}};
  }

  // The products of readers i and writers j, times the readers' factors, the decay between them,
  // and the writers' beta if kWeighsWrites. It is 0 where the writer is `gap` or more tokens after
  // the reader. Under the additive rule a token's own pairs have their own weights instead.
  LINATTN_DEVICE Floats weigh(const Floats& products, const RowValues& factors, int i, int j,
                              int gap) const {
    const RowValues reader_logs = gates_.log2_decays.rows(i);
    const ColumnValues writer_logs = gates_.log2_decays.columns(j);
    const Floats scores = times(products, factors);
    const Floats weighed = kWeighsWrites ? times(scores, gates_.betas.columns(j)) : scores;
    const bool has_own_pairs = !V::kErases && i == j;
    const ColumnValues own = has_own_pairs ? gates_.own.columns(j) : ColumnValues{};
    return Floats::of([&](int e) {
      const float decayed = weighed[e] * ptx::exp2(reader_logs[e] - writer_logs[e]);
      const bool is_own = has_own_pairs & is_own_pair(problem_, row_of(e), column_of(e));
      const bool is_later = column_of(e) - row_of(e) >= (i - j) * kTile + gap;
      const bool is_void = (is_later & !is_own) | (has_norms_ & has_overflowed(products[e]));
      return is_void ? 0 : is_own ? scores[e] * own[e] : decayed;
    });
  }

  const Problem& problem_;
  RawTokens<V>& tokens_;
  ChunkGates<V>& gates_;
  RawMatrices<V>& to_;
  const SavedTokens saved_;
  const bool has_norms_;
};

// Whether a tile's keys repeat each other, given K K^T. Each repeat erases a write, and with single
// terms the gradients miss their bound where keys have fewer than about twelve directions. The mean
// eighth power of their cosines finds near copies, and the cosines' variance finds a low rank.
// Neither minds keys that merely share a mean, as those of most models do.
LINATTN_DEVICE bool have_repeats(const Floats& products) {
  constexpr float kMostEighthPower = 0.025F;
  constexpr float kMostVariance = 0.09F;
  RowValues rows = RowValues::diagonal_of(products);
  ColumnValues columns = ColumnValues::diagonal_of(products);
#pragma unroll
  for (float& x : rows.x) x = inverse_norm(x);
#pragma unroll
  for (float& x : columns.x) x = inverse_norm(x);
  const Floats cosines = Floats::of(
      [&](int e) { return row_of(e) == column_of(e) ? 0 : products[e] * rows[e] * columns[e]; });
  const auto mean_of = [](const Floats& a, const auto& b) {
    return sum_lanes(dot(a, b)) * (1.0F / (kTile * (kTile - 1)));
  };
  const Floats fourth_powers = times(times(cosines, cosines), times(cosines, cosines));
  const float mean = mean_of(cosines, RowValues::all(1));
  return (mean_of(fourth_powers, fourth_powers) > kMostEighthPower) |
         (mean_of(cosines, cosines) - mean * mean > kMostVariance);
}

}  // namespace linattn::cuda::attention::gated
