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
      : problem_(work.problem), layout_(work.layout), feed_(layout_, chunk.record) {
    if (thread_index() != 0) return;
    const auto first_rows = [&](const Rows& rows, const Rows& grads, const Tokens& tokens) {
      return FirstRows{chunk.first_row(rows, tokens), chunk.first_row(grads, tokens)};
    };
    Memory& memory = Memory::get();
    memory.chunk = chunk;
    memory.queries = first_rows(problem_.query, problem_.grad.query, chunk.queries);
    memory.keys = first_rows(problem_.key, problem_.grad.key, chunk.keys);
    if (V::kPerChannel)
      memory.log_decays = first_rows(problem_.log_decay.rows, problem_.grad.log_decay, chunk.keys);
  }

  LINATTN_DEVICE void run() {
    clear_sums();
    PairGrads<V> pairs;
#pragma unroll 1
    for (int tile = 0; tile < layout_.value_tiles; ++tile) pairs.add(feed_.next().values);
    pairs.publish(problem_);

    Inputs inputs;
    if constexpr (V::kPerChannel) {
      load(warp(), inputs);
      __syncthreads();  // the pairs' gradients are read before the next piece is
    }
#pragma unroll 1
    for (int c = warp(); c < layout_.key_tiles; c += kBlockWarps) find_channels(c, inputs);

    __syncthreads();
    if (!V::kPerChannel && warp() == 0 && problem_.grad.log_decay)
      TokenGateGrads<V>::store(problem_);
    if (problem_.feature_map != FeatureMap::kL2Norm) return;
#pragma unroll 1
    for (int c = warp(); c * kTile < problem_.key_dim; c += kBlockWarps) project(c);
  }

 private:
  // The queries or the keys.
  struct Input {
    const Rows& rows;
    const Rows& grads;
    const FirstRows& first;
    const Tokens& tokens;
    LiveRows live;
    Sum along;
    const float* norms;
  };

  // Of 16 channels, on their way from memory.
  struct Inputs {
    Half queries[V::kTiles];
    Half keys[V::kTiles];
    Tiles logs;
  };

  LINATTN_DEVICE Input queries() const {
    const Memory& memory = Memory::get();
    const Tokens& tokens = memory.chunk.queries;
    return {problem_.query, problem_.grad.query, memory.queries,           tokens,
            tokens.rows(),  kAlongQuery,         memory.scalars.query_norm};
  }
  LINATTN_DEVICE Input keys() const {
    const Memory& memory = Memory::get();
    return {problem_.key,
            problem_.grad.key,
            memory.keys,
            memory.chunk.keys,
            memory.scalars.keys[lane() / 4],
            kAlongKey,
            memory.scalars.key_norm};
  }
  LINATTN_DEVICE Features<V> features(const Input& input) const {
    return {problem_, input.rows, input.first.input, input.live};
  }
  LINATTN_DEVICE typename V::Tensor grads_of(const Input& input) const {
    return tensor_at<V>(input.grads, input.first.grad, problem_.key_dim);
  }

  LINATTN_DEVICE static void clear_sums() {
#pragma unroll
    for (auto& sums : Memory::get().sums[warp()]) {
#pragma unroll
      for (int row = lane(); row < V::kChunk; row += kWarp) sums[row] = 0;
    }
    if (lane() == 0) Memory::get().state_products[warp()] = 0;
  }

  LINATTN_DEVICE void load(int c, Inputs& inputs) const {
    features(queries()).load(c, inputs.queries);
    features(keys()).load(c, inputs.keys);
    if (V::kPerChannel)
      ChannelGates<V>(problem_, Memory::get().log_decays.input, keys().live).load(c, inputs.logs);
  }

  // With a decay per token, or none. Reading the states hides the latency of the inputs.
  LINATTN_DEVICE void find_channels(int c, Inputs& inputs)
    requires(!V::kPerChannel)
  {
    load(c, inputs);
    const StateReads<V> reads = read_states(c);
    FeatureGrads<V> grads;
    features(queries()).get(c, inputs.queries, grads.queries);
    features(keys()).get(c, inputs.keys, grads.keys);
    grads.add_states(reads, AllPairs::decayed, AllPairs::decayed);
    grads.add_level(AllPairs{});
    if (problem_.grad.log_decay) grads.gates.publish(ColumnValues::diagonal_of(reads.products));
    finish(c, grads);
  }

  // The levels come first, because they leave no registers for the states' part.
  LINATTN_DEVICE void find_channels(int c, Inputs& inputs)
    requires(V::kPerChannel)
  {
    FeatureGrads<V> grads;
    features(queries()).get(c, inputs.queries, grads.queries);
    features(keys()).get(c, inputs.keys, grads.keys);
    grads.gates.see(inputs.logs, keys().live);
    ChannelDecay decay(inputs.logs);
    decay.for_each_level([&](const auto& level) { grads.add_level(level); });
    const StateReads<V> reads = read_states(c);
    grads.add_states(
        reads, [&](int i, const Floats& x) { return times(x, decay.since_start[i]); },
        [&](int i, const Floats& x) { return times(x, decay.until_end[i]); });
    const ColumnValues state_products = ColumnValues::diagonal_of(reads.products);
    load(c + kBlockWarps, inputs);
    if (problem_.grad.log_decay) grads.gates.store(problem_, c, state_products);
    finish(c, grads);
  }

  LINATTN_DEVICE StateReads<V> read_states(int c) {
    const auto channels = [&](int part) {
      return part_at<float>(Memory::get().chunk.record, part) + c * kTile;
    };
    const ColumnValues decays = load_channels(channels(layout_.decays));
    StateReads<V> reads;
    if (V::kQuotient)
      reads.start_with_z(channels(layout_.z), channels(layout_.z) + layout_.key_tiles * kTile);
#pragma unroll 1
    for (int tile = 0; tile < layout_.value_tiles; ++tile) {
      const auto states = reads.add(feed_.next());
      if (feed_.has_remainders()) reads.add_remainders(feed_.next(), states);
    }
    reads.products = times(reads.products, decays);
    return reads;
  }

  LINATTN_DEVICE void finish(int c, FeatureGrads<V>& grads) const {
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
    grads_of(input)[c].store(input.tokens.rows(), rounded);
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
      features(inputs[n]).load(c, rows[n]);
      grads_of(inputs[n])[c].load(inputs[n].live, grads[n]);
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
      grads_of(input)[c].store(input.live, grads[n]);
    }
  }

  const Problem& problem_;
  const Layout& layout_;
  GradientFeed<V> feed_;
};

// The bfloat16 delta rule leaves enough registers for a third block on each multiprocessor.
template <class V>
__global__ void __launch_bounds__(kBlockThreads, V::kRemainders ? 3 : 1)
    gradients_kernel(const __grid_constant__ Work work) {
  const Chunk chunk = Chunk::of_block(work, V::kChunk);
  if (chunk.record != nullptr) ChunkGradients<V>(work, chunk).run();
}

template <DType kDType, Kind kKind, bool kPerChannel>
void ChunkKernels<kDType, kKind, kPerChannel>::find_gradients(const Work& work,
                                                              cudaStream_t stream) {
  using V = Variant<kDType, kKind, kPerChannel>;
  launch(gradients_kernel<V>, {work.chunks(), kBlockThreads, GradientFeed<V>::kBytes}, stream,
         work);
}

}  // namespace linattn::cuda::attention::staged
