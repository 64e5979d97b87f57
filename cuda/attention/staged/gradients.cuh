// The last stage: a block takes a chunk, and each of its warps 16 key channels at a time.
#pragma once

#include "cuda/attention/staged/feature_grads.cuh"
#include "cuda/attention/staged/pair_grads.cuh"

namespace linattn::cuda::attention::staged {

template <class V>
class ChunkGradients {
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using Memory = GradientMemory<V>;

 public:
  LINATTN_DEVICE ChunkGradients(const Work& work, const Chunk& chunk)
      : problem_(work.problem), layout_(work.layout), chunk_(chunk), feed_(layout_, chunk.record) {}

  LINATTN_DEVICE void run() {
    clear_sums();
    PairGrads<V> pairs;
#pragma unroll 1
    for (int tile = 0; tile < layout_.value_tiles; ++tile) pairs.add(feed_.next().values);
    pairs.publish(problem_, chunk_);

#pragma unroll 1
    for (int c = warp(); c < layout_.key_tiles; c += kBlockWarps) find_channels(c);

    __syncthreads();
    if (!V::kPerChannel && warp() == 0 && problem_.grad.log_decay)
      TokenGateGrads<V>::store(problem_, chunk_);
    if (problem_.feature_map != FeatureMap::kL2Norm) return;
#pragma unroll 1
    for (int c = warp(); c * kTile < problem_.key_dim; c += kBlockWarps) project(c);
  }

 private:
  // The queries or the keys.
  struct Input {
    const Rows& rows;
    const Rows& grads;
    const Tokens& tokens;
    LiveRows live;
    Sum along;
    const float* norms;
  };

  LINATTN_DEVICE Input queries() const {
    return {problem_.query, problem_.grad.query, chunk_.queries, chunk_.queries.rows(), kAlongQuery,
            Memory::get().scalars.query_norm};
  }
  LINATTN_DEVICE Input keys() const {
    const auto& scalars = Memory::get().scalars;
    return {problem_.key, problem_.grad.key, chunk_.keys, scalars.keys[lane() / 4], kAlongKey,
            scalars.key_norm};
  }
  LINATTN_DEVICE Features<V> features(const Input& input) const {
    return {problem_, input.rows, chunk_, input.tokens.first, input.live};
  }
  LINATTN_DEVICE typename V::Tensor tensor(const Rows& rows) const {
    return {rows, chunk_.batch, chunk_.head, problem_.key_dim};
  }

  LINATTN_DEVICE static void clear_sums() {
#pragma unroll
    for (auto& sums : Memory::get().sums[warp()]) {
#pragma unroll
      for (int row = lane(); row < V::kChunk; row += kWarp) sums[row] = 0;
    }
    if (lane() == 0) Memory::get().state_products[warp()] = 0;
  }

  LINATTN_DEVICE void find_channels(int c) {
    const bool exists = c * kTile < problem_.key_dim;
    const auto channels = [&](int part) { return part_at<float>(chunk_.record, part) + c * kTile; };
    Features<V> query_features = features(queries());
    Features<V> key_features = features(keys());
    Tiles logs;
    query_features.load(c);
    key_features.load(c);
    if (V::kPerChannel) ChannelGates<V>(problem_, chunk_, keys().live).load(c, logs);
    const ColumnValues decays = load_channels(channels(layout_.decays));

    StateReads<V> reads;
    if (V::kQuotient)
      reads.start_with_z(channels(layout_.z), channels(layout_.z) + layout_.key_tiles * kTile);
#pragma unroll 1
    for (int tile = 0; tile < layout_.value_tiles; ++tile) reads.add(feed_.next());
    if (!exists) return;
    const ColumnValues state_products = ColumnValues::diagonal_of(times(reads.products, decays));

    FeatureGrads<V> grads;
    query_features.get(c, grads.queries);
    key_features.get(c, grads.keys);
    if constexpr (V::kPerChannel) {
      grads.gates.see(logs, keys().live);
      ChannelDecay decay(logs);
      decay.for_each_level([&](const auto& level) { grads.add_level(level); });
      grads.add_states(
          reads, [&](int i, const Floats& x) { return times(x, decay.since_start[i]); },
          [&](int i, const Floats& x) { return times(x, decay.until_end[i]); });
      if (problem_.grad.log_decay) grads.gates.store(problem_, chunk_, c, state_products);
    } else {
      grads.add_states(reads, AllPairs::decayed, AllPairs::decayed);
      grads.add_level(AllPairs{});
      if (problem_.grad.log_decay) grads.gates.publish(state_products);
    }
    grads.add_own_pairs();
    store(queries(), c, grads.queries, grads.query_grads);
    store(keys(), c, grads.keys, grads.key_grads);
  }

  // Takes the gradients back through phi. "l2norm" needs all channels for that, and project().
  LINATTN_DEVICE void store(const Input& input, int c, const Tiles& features, Tiles& grads) const {
    const auto through = [&](FeatureMap known) {
#pragma unroll
      for (int i = 0; i < V::kTiles; ++i) {
        grads[i] = Floats::of(
            [&](int e) { return input_grad(known, features[i][e], grads[i][e], 1.0F, 0.0F); });
      }
    };
    if (problem_.feature_map == FeatureMap::kElu) through(FeatureMap::kElu);
    if (problem_.feature_map == FeatureMap::kRelu) through(FeatureMap::kRelu);
    Half rounded[V::kTiles];
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) rounded[i] = input.live.keep(i, Half::from(grads[i]));
    tensor(input.grads).store(input.tokens.first, input.tokens.rows(), c, rounded);
    if (problem_.feature_map != FeatureMap::kL2Norm) return;
#pragma unroll
    for (int i = 0; i < V::kTiles; ++i) {
      RowValues along = {};
      add_row_dots(along, features[i], grads[i]);
      add_to_sums<V>(input.along, i, along);
    }
  }

  // Takes the part along each input out of its gradient. A lane reads back what it has stored.
  LINATTN_DEVICE void project(int c) const {
    const Input inputs[2] = {queries(), keys()};
    Half rows[2][V::kTiles];
    Half grads[2][V::kTiles];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      tensor(inputs[n].rows).load(inputs[n].tokens.first, inputs[n].live, c, rows[n]);
      tensor(inputs[n].grads).load(inputs[n].tokens.first, inputs[n].live, c, grads[n]);
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const Input& input = inputs[n];
#pragma unroll
      for (int i = 0; i < V::kTiles; ++i) {
        const auto factor = [&](int row) {
          return Memory::get().total(input.along, row) * input.norms[row] * input.norms[row];
        };
        const RowValues factors{{factor(i * kTile + row_of(0)), factor(i * kTile + row_of(2))}};
        grads[n][i] = Half::from(minus(times(grads[n][i]), times(rows[n][i], factors)));
      }
      tensor(input.grads).store(input.tokens.first, input.live, c, grads[n]);
    }
  }

  const Problem& problem_;
  const Layout& layout_;
  const Chunk& chunk_;
  GradientFeed<V> feed_;
};

template <class V>
__global__ void __launch_bounds__(kBlockThreads, 1)
    gradients_kernel(const __grid_constant__ Work work) {
  const Chunk chunk = Chunk::of_block(work, V::kChunk);
  if (chunk.record != nullptr) ChunkGradients<V>(work, chunk).run();
}

template <DType kDType, Kind kKind, bool kPerChannel>
void ChunkKernels<kDType, kKind, kPerChannel>::find_gradients(const Work& work,
                                                              cudaStream_t stream) {
  using V = Variant<kDType, kKind, kPerChannel>;
  launch(gradients_kernel<V>, {work.chunks(), kBlockThreads, GradientFeed<V>::kBytes}, stream, work);
}

}  // namespace linattn::cuda::attention::staged
