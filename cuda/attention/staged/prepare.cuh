// The first stage: all of a chunk that does not depend on the state. One warp takes a chunk.
#pragma once

#include <cfloat>

#include "cuda/attention/staged/channel_decay.cuh"
#include "cuda/attention/staged/delta.cuh"
#include "cuda/attention/staged/features.cuh"

namespace linattn::cuda::attention::staged {

template <class V>
class Preparation {
  using Tiles = typename V::Tiles;
  using TokenScalars = typename V::TokenScalars;

 public:
  LINATTN_DEVICE Preparation(const Work& work, const Chunk& chunk)
      : work_(work),
        problem_(work.problem),
        layout_(work.layout),
        chunk_(chunk),
        live_keys_(chunk.live_keys<V::kTiles>(work.problem.mask)) {}

  LINATTN_DEVICE void run() {
    const TokenDecay<V::kChunk> token_decay(problem_, chunk_, !V::kPerChannel);
    const Features<V> query_features(problem_, problem_.query,
                                     chunk_.first_row(problem_.query, chunk_.queries),
                                     work_.has_queries ? chunk_.queries.rows() : LiveRows{});
    const Features<V> key_features(problem_, problem_.key,
                                   chunk_.first_row(problem_.key, chunk_.keys), live_keys_);
    const ChannelGates<V> gates(problem_, chunk_.first_row(problem_.log_decay.rows, chunk_.keys),
                                live_keys_);
    typename V::Half query_inputs[V::kTiles];
    typename V::Half key_inputs[V::kTiles];
    Tiles logs;
    const auto load = [&](int c) {
      query_features.load(c, query_inputs);
      key_features.load(c, key_inputs);
      if (V::kPerChannel) gates.load(c, logs);
    };
    load(0);
    start_scalars();
#pragma unroll 1
    for (int c = 0; c < layout_.key_tiles; ++c) {
      Tiles queries;
      Tiles keys;
      query_features.get(c, query_inputs, queries);
      key_features.get(c, key_inputs, keys);
      add_squares(queries, keys);
      if constexpr (V::kPerChannel) {
        store_channels(decays() + c * kTile, ChannelDecay::total(logs));
        ChannelDecay decay(logs);
        load(c + 1);
        add_decayed_channels(c, queries, keys, decay);
      } else {
        load(c + 1);
        add_channels(c, queries, keys);
      }
    }

    publish_norms();
    const float collinearity =
        V::kRemainders && layout_.remainders != 0 ? collinearity_of<V>(overlaps_, key_squares_) : 0;
    if (lane() == 0) scalars().collinearity = collinearity;
    __syncthreads();
    const float total = token_decay.publish(scalars());
    for (int k = lane(); !V::kPerChannel && k < layout_.key_tiles * kTile; k += kWarp)
      decays()[k] = total;
    __syncthreads();
    store_matrices();
  }

 private:
  LINATTN_DEVICE static TokenScalars& scalars() {
    return *reinterpret_cast<TokenScalars*>(ptx::shared_memory());
  }
  LINATTN_DEVICE float* decays() const { return part_at<float>(chunk_.record, layout_.decays); }

  LINATTN_DEVICE void start_scalars() const {
#pragma unroll
    for (int row = lane(); row < V::kChunk; row += kWarp) {
      scalars().weight[row] = static_cast<float>(problem_.scale);
      scalars().bias[row] = 0;
      scalars().betas[row] = V::kErases ? load_beta(problem_, chunk_, row) : 1;
    }
    if (lane() % 4 == 0) scalars().keys[lane() / 4] = live_keys_;
  }

  LINATTN_DEVICE void add_squares(const Tiles& queries, const Tiles& keys) {
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      add_row_dots(query_squares_[i], queries[i], queries[i]);
      add_row_dots(key_squares_[i], keys[i], keys[i]);
    }
  }

  template <class PairLevel>
  LINATTN_DEVICE void add_level(const PairLevel& level, const Tiles& queries, const Tiles& keys) {
    Split<V::kKeyTerms> key_operands[V::kTiles];
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      const auto query = Split<V::kInputTerms>::from(level.decayed(i, queries[i]));
      key_operands[i] = Split<V::kKeyTerms>::from(level.decayed(i, keys[i]));
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        if (!level.has(i, j)) continue;
        level.add_pairs(scores_[pair_index(i, j)], query, key_operands[j]);
        if (V::kErases)
          level.add_pairs(overlaps_[pair_index(i, j)], key_operands[i], key_operands[j]);
      }
    }
  }

  LINATTN_DEVICE void add_channels(int c, const Tiles& queries, const Tiles& keys) {
    add_level(AllPairs{}, queries, keys);
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      store_query(c, i, queries[i]);
      store_key(layout_.writers, c, i, keys[i]);
    }
  }

  LINATTN_DEVICE void add_decayed_channels(int c, const Tiles& queries, const Tiles& keys,
                                           ChannelDecay& decay) {
    decay.for_each_level([&](const auto& level) { add_level(level, queries, keys); });
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      add_row_dots(own_scores_[i], queries[i], keys[i]);
      store_query(c, i, times(queries[i], decay.since_start[i]));
      store_key(layout_.writers, c, i, times(keys[i], decay.until_end[i]));
      if (V::kErases) store_key(layout_.readers, c, i, times(keys[i], decay.since_start[i]));
    }
  }

  LINATTN_DEVICE void store_query(int c, int i, const Floats& tile) const {
    if (work_.has_queries) part_at<typename V::Queries>(chunk_.record, 0)[c][i].store(tile);
  }
  LINATTN_DEVICE void store_key(int part, int c, int i, const Floats& tile) const {
    part_at<typename V::Keys>(chunk_.record, part)[c][i].store(tile);
  }

  LINATTN_DEVICE void publish_norms() const {
    const auto norms = [&](const RowValues& shares) {
      if (problem_.feature_map != FeatureMap::kL2Norm) return RowValues{{1, 1}};
      const RowValues squares = row_totals(shares);
      return RowValues{{l2_factor(squares.x[0]), l2_factor(squares.x[1])}};
    };
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      norms(query_squares_[i]).store(scalars().query_norm + i * kTile);
      norms(key_squares_[i]).store(scalars().key_norm + i * kTile);
    }
  }

  // Under "l2norm", a product can only overflow if a norm has, whose factor is then 0. A NaN in an
  // input still comes through in its factor.
  LINATTN_DEVICE Floats bounded(const Floats& products) const {
    if (problem_.feature_map != FeatureMap::kL2Norm) return products;
    return Floats::of([&](int e) { return magnitude(products[e]) <= FLT_MAX ? products[e] : 0; });
  }

  LINATTN_DEVICE void store_matrices() {
    auto& to = *part_at<typename V::Matrices>(chunk_.record, layout_.matrices);
    constexpr int kVectors = sizeof(TokenScalars) / sizeof(ColumnValues);
    for (int n = lane(); n < kVectors; n += kWarp) {
      reinterpret_cast<ColumnValues*>(&to.scalars)[n] =
          reinterpret_cast<ColumnValues*>(&scalars())[n];
    }
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      if constexpr (V::kPerChannel) {
        const RowValues own = row_totals(own_scores_[i]);
        Floats& tile = scores_[pair_index(i, i)];
        tile = Floats::of([&](int e) { return row_of(e) == column_of(e) ? own[e] : tile[e]; });
      }
      const auto query_norms = RowValues::load(scalars().query_norm + i * kTile);
      const auto key_norms = RowValues::load(scalars().key_norm + i * kTile);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        const int n = pair_index(i, j);
        to.triangles[V::kScores][n].store(
            weigh_pairs<V>(times(bounded(scores_[n]), query_norms), scalars(), i, j, 1));
        if (V::kErases)
          overlaps_[n] =
              weigh_pairs<V>(times(bounded(overlaps_[n]), key_norms), scalars(), i, j, 0);
      }
    }
    if constexpr (V::kErases) {
      const auto betas = [](int j) { return ColumnValues::load(scalars().betas + j * kTile); };
      store_corrections<V>(overlaps_, betas, to.triangles[V::kCorrections]);
    }
  }

  const Work& work_;
  const Problem& problem_;
  const Layout& layout_;
  const Chunk& chunk_;
  const LiveRows live_keys_;

  // Sums over the channels so far.
  Floats scores_[V::kPairs] = {};
  Floats overlaps_[V::kPairs] = {};       // A
  RowValues own_scores_[V::kTiles] = {};  // P's diagonal, which is in no level
  RowValues query_squares_[V::kTiles] = {};
  RowValues key_squares_[V::kTiles] = {};
};

template <class V>
__global__ void __launch_bounds__(kWarp) prepare_kernel(const __grid_constant__ Work work) {
  const Chunk chunk = Chunk::of_block(work, V::kChunk);
  if (chunk.record != nullptr) Preparation<V>(work, chunk).run();
}

template <DType kDType, Kind kKind, bool kPerChannel>
void ChunkKernels<kDType, kKind, kPerChannel>::prepare(const Work& work, cudaStream_t stream) {
  using V = Variant<kDType, kKind, kPerChannel>;
  launch(prepare_kernel<V>, {work.chunks(), kWarp, sizeof(typename V::TokenScalars)}, stream, work);
}

}  // namespace linattn::cuda::attention::staged
