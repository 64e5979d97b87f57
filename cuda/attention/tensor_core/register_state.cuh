// The state during a sweep: M^T in float32 registers, 16 of its rows in each warp, and z beside it.
// So a warp computes the transposed result for its 16 channels on its own.
#pragma once

#include "cuda/attention/state.cuh"
#include "cuda/attention/tensor_core/layout.cuh"

namespace linattn::cuda::attention {

template <class V>
class RegisterState {
  using S = typename V::Shape;
  using Half = typename V::Half;
  using WideOperand = typename V::WideOperand;
  static constexpr Role kRole = V::kRole;

 public:
  LINATTN_DEVICE explicit RegisterState(const Problem& problem) : problem_(problem) {}

  // Where the state lies between spans.
  LINATTN_DEVICE static State<float> in_shared_memory() {
    return {&shared().kv[0][0], S::kWidth + 1, 1, shared().z, shared().centre,
            shared().survival,  shared().norms};
  }

  // From there, after a barrier. It ends with one.
  LINATTN_DEVICE void load() {
    for_each_element([&](float& element, int k, int v, int) {
      if (k < problem_.key_dim && v < problem_.value_dim) element = shared().kv[k][v];
    });
    z_ = RowValues::load(shared().z + warp() * kTile);
    __syncthreads();
  }

  // To there. It starts with a barrier.
  LINATTN_DEVICE State<float> store() {
    __syncthreads();
    for_each_element([&](float element, int k, int v, int) { shared().kv[k][v] = element; });
    store_z();
    return in_shared_memory();
  }

  LINATTN_DEVICE void store_z() const { z_.store(shared().z + warp() * kTile); }

  // dq's sweep stores S at a checkpoint, and dk's takes its product with dS. Both have key channels
  // in their rows, so each lane meets the same elements, straight from its registers.
  LINATTN_DEVICE void checkpoint(const Plan& plan, int head, std::int64_t entry) {
    float* kv = plan.states.kv.at<float>(entry, head);
    float* z = plan.states.z.at<float>(entry, head);
    RowValues products = {};
    for_each_element([&](float element, int k, int v, int e) {
      if (k >= problem_.key_dim || v >= problem_.value_dim) return;
      float& stored = kv[k * problem_.value_dim + v];
      if (kRole == Role::kQueryGrad) stored = element;
      if (kRole == Role::kKeyGrad) products.x[e / 2 % 2] += element * stored;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int k = warp() * kTile + row_of(2 * half);
      const float product = sum_lanes<4>(products.x[half]);
      if (k >= problem_.key_dim || lane() % 4 != 0) continue;
      if (kRole == Role::kQueryGrad) z[k] = z_.x[half];
      if (kRole == Role::kKeyGrad)
        plan.decays.at<float>(entry, head)[k] = product + z_.x[half] * z[k];
    }
  }

  // result^T = M^T readers^T, decayed; dk also takes dz.
  LINATTN_DEVICE void read(Stage<V>& stage, typename V::Accumulators& result) const {
    // dq always takes two terms: what centring leaves of the values' mean still cancels in it.
    using StateOperand = Terms<WideOperand, kRole == Role::kQueryGrad ? 2 : V::kTerms>;
#pragma unroll
    for (int i = 0; kRole == Role::kKeyGrad && i < S::kTokenTiles; ++i) result[i] = z_tile();
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
      const auto state = StateOperand::from(tiles_[c]);
#pragma unroll
      for (int i = 0; i < S::kTokenTiles; ++i) {
        add_product(result[i], state, WideOperand::from(stage.readers.tile(i, c, Side::kRight)));
      }
    }
    if constexpr (V::kDecays) {
#pragma unroll
      for (int i = 0; i < S::kTokenTiles; ++i)
        result[i] = scale_columns(result[i], stage.decay.readers + i * kTile);
    }
  }

  // For dq: z as each token reads it. A causal sweep without decay gets that from write().
  template <bool kCausal>
  LINATTN_DEVICE void read_z(Stage<V>& stage) const {
#pragma unroll
    for (int i = 0; i < S::kTokenTiles; ++i) {
      if constexpr (kRole == Role::kQueryGrad && V::kDecays) {
        if (problem_.normalize) shared().sweep.token_z.store_transposed(i, decayed_z(stage, i));
      } else if constexpr (kRole == Role::kQueryGrad && !kCausal) {
        shared().sweep.token_z.store_transposed(i, z_tile());
      }
    }
  }

  // M^T = decay M^T + (weights contents)^T selectors, and the same for z.
  template <bool kCausal>
  LINATTN_DEVICE void write(Stage<V>& stage) {
    if constexpr (V::kDecays) {
      write_with_decay(stage);
    } else {
      write_without_decay<kCausal>(stage);
    }
    if (kRole == Role::kOutput) store_z();  // for the next chunk's denominators
  }

 private:
  LINATTN_DEVICE static SharedMemory<V>& shared() { return SharedMemory<V>::get(); }

  // Calls visit(element, k, v, its place e in its tile) for this lane's part of the state.
  template <class Visit>
  LINATTN_DEVICE void for_each_element(Visit visit) {
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        const int row = warp() * kTile + row_of(e);
        const int column = c * kTile + column_of(e);
        visit(tiles_[c].x[e], transposes_state(kRole) ? row : column,
              transposes_state(kRole) ? column : row, e);
      }
    }
  }

  // z in every column.
  LINATTN_DEVICE Floats z_tile() const {
    return Floats::of([&](int e) { return z_[e]; });
  }

  // z as each token of tile i finds it, before its own write. A constant decay would round the same
  // way at every token, so the pairs' decays keep all of their digits.
  LINATTN_DEVICE Floats decayed_z(Stage<V>& stage, int i) const {
    using PairOperand = Terms<WideOperand, V::kDType == DType::kBFloat16 ? 3 : 2>;
    Floats z = scale_columns(z_, stage.decay.readers + i * kTile);
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      if (j > i) continue;
      const auto keys = WideOperand::from(stage.contents.transposed_tile(j, warp(), Side::kLeft));
      const Floats earlier_pairs = Floats::of([&](int e) {
        return i == j && column_of(e) >= row_of(e) ? 0 : stage.decay.pair(i, j, e);
      });
      add_product(z, keys, PairOperand::from(earlier_pairs));
    }
    return z;
  }

  template <bool kCausal>
  LINATTN_DEVICE void write_without_decay(Stage<V>& stage) {
    using Contents = std::conditional_t<V::kSweep == Sweep::kForward, Half, WideOperand>;
    Contents weighted[S::kTokenTiles];
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const Half contents = stage.contents.transposed_tile(j, warp(), Side::kLeft);
      if constexpr (V::kSweep == Sweep::kForward) {
        weighted[j] = contents;
        if (!problem_.normalize) continue;
        const Half keys = kRole == Role::kOutput
                              ? stage.selectors.transposed_tile(j, warp(), Side::kLeft)
                              : contents;
        add_keys_to_z<kCausal>(keys, j);
      } else {
        const Token<float>* tokens = stage.tokens + j * kTile;
        weighted[j] = WideOperand::from(
            Floats::of([&](int e) { return contents[e] * tokens[column_of(e)].weight; }));
        if (kRole == Role::kKeyGrad && problem_.normalize) {
          z_.add_sums([&](int e) { return weighted[j][e] * tokens[column_of(e)].bias; });
        }
      }
    }
    add_writes<Contents>(stage, 0, weighted, [](float before, float sum) { return before + sum; });
  }

  // A tile of tokens at a time, since two terms of more would not fit the registers.
  LINATTN_DEVICE void write_with_decay(Stage<V>& stage) {
    const DecayFactor<float> total = stage.decay.total;
    RowValues added = {};
#pragma unroll 1
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const Token<float>* tokens = stage.tokens + j * kTile;
      const auto at_chunk_end = [&](typename Stage<V>::Operand& operand) {
        return scale_columns(operand.transposed_tile(j, warp(), Side::kLeft),
                             stage.decay.writers + j * kTile);
      };
      Floats contents = at_chunk_end(stage.contents);
      if (V::kSweep == Sweep::kReverse) {
        contents = Floats::of([&](int e) { return contents[e] * tokens[column_of(e)].weight; });
      }
      const typename V::SplitOperand weighted[1] = {V::SplitOperand::from(contents)};
      add_writes<WideOperand>(stage, j, weighted, j == 0 ? total : DecayFactor<float>{1, 0});
      if (kRole == Role::kValueGrad || !problem_.normalize) continue;
      const Floats features = kRole == Role::kOutput ? at_chunk_end(stage.selectors) : contents;
      added.add_sums([&](int e) {
        return kRole == Role::kKeyGrad ? features[e] * tokens[column_of(e)].bias : features[e];
      });
    }
    z_ = {{total(z_.x[0], added.x[0]), total(z_.x[1], added.x[1])}};
  }

  // The writes are summed from zero, then joined. Tensor cores cut each product off at the
  // precision of the sum that it enters, which in a large state would be a bias that grows with the
  // length.
  template <class Selectors, class Contents, int kTiles, class Join>
  LINATTN_DEVICE void add_writes(Stage<V>& stage, int first_tile,
                                 const Contents (&contents)[kTiles], Join join) {
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
      Floats sum = {};
#pragma unroll
      for (int j = 0; j < kTiles; ++j) {
        const Half selectors = stage.selectors.transposed_tile(first_tile + j, c, Side::kRight);
        add_product(sum, contents[j], Selectors::from(selectors));
      }
      tiles_[c] = Floats::of([&](int e) { return join(tiles_[c][e], sum[e]); });
    }
  }

  // Sums over tokens are products too: with ones, and for each token's z with their triangle.
  template <bool kCausal>
  LINATTN_DEVICE void add_keys_to_z(const Half& keys, int tile) {
    if constexpr (kRole == Role::kQueryGrad && kCausal) {
      const Floats triangle =
          Floats::of([](int e) { return column_of(e) <= row_of(e) ? 1.0F : 0.0F; });
      Floats so_far = z_tile();
      add_product(so_far, keys, Half::from(triangle));
      shared().sweep.token_z.store_transposed(tile, so_far);
    }
    Floats sums = {};
    add_product(sums, keys, Half::from(Floats::of([](int) { return 1.0F; })));
    z_.x[0] += sums[0];
    z_.x[1] += sums[2];
  }

  const Problem& problem_;
  Floats tiles_[S::kWarps] = {};
  RowValues z_ = {};  // of this warp's 16 key channels
};

}  // namespace linattn::cuda::attention
