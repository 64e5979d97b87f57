// What the preparing warps make of one chunk's raw q and k: the triangles and the scalars.
//
// Only the norms of rows occur, and they are the diagonals of products that the same warp forms. So
// the four warps exchange nothing:
//
//            delta rule                        additive rule
//   warp 0   keys 0                            keys 0, and P(0, 0)
//   warp 1   keys 1, and the chunk's decay     the same, and the gates
//   warp 2   L(1, 0) and P(0, 0)               P(1, 0)
//   warp 3   P(1, 1), P(1, 0), and the gates   P(1, 1)
//
// The numbers are tiles of tokens. The gates are those of the next chunk; see pipeline.cuh.
//
// All these tiles go through the same instructions. With a copy for each, the sweep's loops would
// outgrow a multiprocessor's 32 KB cache of instructions.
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

// The products of one tile of readers, which are keys or queries, with tile j of the keys.
struct PairJob {
  bool of_keys;
  int i;
  int j;

  // As a digit that is not 0, so that a warp's list of jobs is one number.
  LINATTN_INLINE constexpr unsigned digit() const { return 8 + (of_keys ? 4 : 0) + 2 * i + j; }
  LINATTN_DEVICE static PairJob first_of(unsigned digits) {
    return {(digits & 4) != 0, static_cast<int>(digits >> 1 & 1), static_cast<int>(digits & 1)};
  }
};

// The jobs of a preparing warp, as in the table above.
template <class V>
LINATTN_DEVICE unsigned jobs_of(int warp, bool has_queries) {
  const auto keys = [](int i, int j) { return i < V::kTiles ? PairJob{true, i, j}.digit() : 0; };
  const auto scores = [&](int i, int j) {
    return has_queries && i < V::kTiles ? PairJob{false, i, j}.digit() : 0;
  };
  const auto both = [](unsigned first, unsigned second) {
    return first == 0 ? second : first + 16 * second;
  };
  if (warp == 0) return both(keys(0, 0), V::kErases ? 0 : scores(0, 0));
  if (warp == 1) return keys(1, 1);
  if (warp == 2) return V::kErases ? both(keys(1, 0), scores(0, 0)) : scores(1, 0);
  return both(scores(1, 1), V::kErases ? scores(1, 0) : 0);
}

template <class V, Sweep kSweep>
class RawPreparation {
  static constexpr bool kForward = kSweep == Sweep::kForward;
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
        ptx::exp2(total - gates_.log2_decays[lane()]) * (kForward ? gates_.betas[lane()] : 1);
  }

  // Loads tile i of the keys or the queries, as the readers of the next prepare_pairs(). If they
  // are to meet their own tokens, it also stores their scalars.
  LINATTN_DEVICE void take_readers(const PairJob& job) {
    const int i = job.i;
    const bool has_squares = V::kErases || has_norms_;
    squares_ = {};
    if (has_squares || !job.of_keys) {
      auto& rows = job.of_keys ? tokens_.keys : tokens_.queries;
      for_each_channel_tile([&](int c) { readers_[c] = rows.tile(i, c, Side::kLeft); });
    }
    if (has_squares)
      for_each_channel_tile([&](int c) { add_product(squares_, readers_[c], readers_[c]); });
    const RowValues norms = inverse_norms(squares_);
    const RowValues scaled = job.of_keys ? with_reverse_betas(i, norms)
                                         : RowValues::all(static_cast<float>(problem_.scale));
    factors_ = scaled * norms;
    if (job.of_keys) factors_ = RowValues::all(-1) * factors_;
    if (job.j != i) return;
    if (!kForward && has_norms_) saved_.store_norms(job.of_keys ? 1 : 0, i, norms);
    if (job.of_keys) to_.value_scales.store(i, scaled);
    (job.of_keys ? to_.key_reads : to_.query_reads).store(i, factors_ * since_start(i));
  }

  // Stores a tile of P or of -L, or on the diagonal the inverse of that tile of I + L.
  LINATTN_DEVICE void prepare_pairs(const PairJob& job, InversionScratch& scratch) {
    if (job.of_keys && !V::kErases) return;
    const bool inverts = V::kErases && job.of_keys && job.i == job.j;
    Floats products = squares_;
    if (!inverts) {
      products = {};
      for_each_channel_tile([&](int c) {
        add_product(products, readers_[c], tokens_.keys.tile(job.j, c, Side::kRight));
      });
    }
    const Floats weighed = weigh(products, factors_, job.i, job.j, job.of_keys ? 0 : 1);
    auto& tile =
        to_.triangles[V::kErases && job.of_keys ? kSolver : kScores][pair_index(job.i, job.j)];
    if constexpr (V::kErases) {
      if (inverts) return store_inverse(tile, times(weighed, RowValues::all(-1)), scratch);
    }
    tile.store(weighed);
  }

  // The products of the last readers with each other.
  LINATTN_DEVICE const Floats& squares() const { return squares_; }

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
    return kForward ? factors : factors * gates_.betas.rows(i);
  }

  LINATTN_DEVICE RowValues since_start(int i) const {
    const RowValues logs = gates_.log2_decays.rows(i);
    return {{ptx::exp2(logs.x[0]), ptx::exp2(logs.x[1])}};
  }

  // The products of readers i and writers j, times the readers' factors, the decay between them,
  // and going forward the writers' beta. It is 0 where the writer is `gap` or more tokens after the
  // reader.
  LINATTN_DEVICE Floats weigh(const Floats& products, const RowValues& factors, int i, int j,
                              int gap) const {
    const RowValues reader_logs = gates_.log2_decays.rows(i);
    const ColumnValues writer_logs = gates_.log2_decays.columns(j);
    Floats weighed = times(products, factors);
    if (kForward) weighed = times(weighed, gates_.betas.columns(j));
    return Floats::of([&](int e) {
      const float decayed = weighed[e] * ptx::exp2(reader_logs[e] - writer_logs[e]);
      const bool is_later = column_of(e) - row_of(e) >= (i - j) * kTile + gap;
      return is_later | (has_norms_ & has_overflowed(products[e])) ? 0 : decayed;
    });
  }

  const Problem& problem_;
  RawTokens<V>& tokens_;
  ChunkGates<V>& gates_;
  RawMatrices<V>& to_;
  const SavedTokens saved_;
  const bool has_norms_;
  Half readers_[V::kKeyTiles];
  Floats squares_;
  RowValues factors_;  // w for queries, and -n^2 for keys, in reverse times beta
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
