// One tile of tokens in a warp's 16 channels: its features, as numbers and as operands, and the way
// from their gradients back to those of the inputs.
#pragma once

#include "cuda/attention/features.cuh"
#include "cuda/attention/gated/computed/gradients/memory.cuh"

namespace linattn::cuda::attention::gated::gradients {

LINATTN_DEVICE ColumnValues of_tile(const float* tokens, int tile) {
  return load_channels(tokens + tile * kTile);
}

// What a Split stands for in the gates' gradients. Two terms are as good as the number itself.
template <int kTerms>
LINATTN_DEVICE Floats as_rounded(const Floats& x) {
  return kTerms == 1 ? value_of(Split<1>::from(x)) : x;
}

template <class R>
class TileFeatures {
 public:
  // With `only_writers` it leaves out q and a.
  LINATTN_DEVICE TileFeatures(FeatureMap map, int tile, bool only_writers)
      : map_(map), tile_(tile) {
    const int step = only_writers ? 2 : 1;
#pragma unroll
    for (int n = step - 1; n < R::kInputs; n += step)
      phi_[n] = times(Memory<R>::get().inputs[n].transposed_tile(tile, warp(), Side::kLeft));
    with_map([&](FeatureMap known) {
#pragma unroll
      for (int n = step - 1; n < R::kInputs; n += step)
        phi_[n] = Floats::of([&](int e) { return feature<true>(known, phi_[n][e], 1.0F); });
    });
  }

  // The same features. RWKV-7's four take too many registers to keep, so they are loaded anew.
  LINATTN_DEVICE TileFeatures again() const {
    return R::kDplr ? TileFeatures(map_, tile_, false) : *this;
  }

  LINATTN_DEVICE Floats of(int role) const {
    const auto& memory = Memory<R>::get();
    const float* scalars =
        R::reads(role) ? memory.scalars[role] : memory.pair_scalars[role - R::kReaders];
    return times(phi_[R::input_of(role)], of_tile(scalars, tile_));
  }

  // Replaces the inputs with their gradients. `feature_grads` lack each token's pairs with itself.
  // `first_a_grad` is for RWKV-7's last place; see roles.cuh.
  LINATTN_DEVICE void store_grads(const Floats (&feature_grads)[R::kRoles],
                                  const RowValues& first_a_grad) const {
    auto& memory = Memory<R>::get();
    Floats grads[R::kInputs];
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) {
      const Floats grad = times(feature_grads[role], of_tile(memory.scalars[role], tile_));
      Floats& sum = grads[R::input_of(role)];
      sum = R::kDelta && !R::reads(role) ? plus(sum, grad) : grad;
    }
#pragma unroll
    for (int n = 0; n < R::kOwnReaders * R::kWriters; ++n) {
      const int reader = R::input_of(n / R::kWriters);
      const int writer = R::input_of(R::kReaders + n % R::kWriters);
      const ColumnValues own = of_tile(memory.own_pairs[n / R::kWriters][n % R::kWriters], tile_);
      grads[reader] = plus(grads[reader], times(phi_[writer], own));
      grads[writer] = plus(grads[writer], times(phi_[reader], own));
    }
    if constexpr (R::kDplr) {
      if (tile_ == R::kTiles - 1 && lane() % 4 == 3) {
        grads[kA].x[element(0, 3)] = first_a_grad.x[0];
        grads[kA].x[element(1, 3)] = first_a_grad.x[1];
      }
    }
    with_map([&](FeatureMap known) {
#pragma unroll
      for (int n = 0; n < R::kInputs; ++n) {
        grads[n] = Floats::of(
            [&](int e) { return input_grad(known, phi_[n][e], grads[n][e], 1.0F, 0.0F); });
      }
    });
    __syncwarp();  // all lanes have loaded the inputs
#pragma unroll
    for (int n = 0; n < R::kInputs; ++n)
      memory.inputs[n].store(tile_, warp(), transposed(R::Half::from(grads[n])));
  }

 private:
  // Calls change(map) with a constant, if phi is elu or relu.
  template <class Change>
  LINATTN_DEVICE void with_map(Change change) const {
    if (R::kDplr) return;
    if (map_ == FeatureMap::kElu) change(FeatureMap::kElu);
    if (map_ == FeatureMap::kRelu) change(FeatureMap::kRelu);
  }

  FeatureMap map_;
  int tile_;
  Floats phi_[R::kInputs];
};

// A tile's decayed features, and their products with the pairs of Memory.
template <class R>
class TileOperands {
 public:
  LINATTN_DEVICE void set(int role, const Floats& x) {
    if (role == 0) query_ = split_by_product<R::kInputTerms, Side::kLeft>(x);
    if (role > 0) others_[role - 1] = split_by_product<R::kValueTerms, Side::kLeft>(x);
    rounded_[role] = role == 0 ? as_rounded<R::kInputTerms>(x) : as_rounded<R::kValueTerms>(x);
  }

  LINATTN_DEVICE const Floats& rounded(int role) const { return rounded_[role]; }

  // Adds what these writers, of tile j, give to a reader of tile i.
  LINATTN_DEVICE void add_writers(Floats& sum, int reader, int i, int j) const {
#pragma unroll
    for (int n = 0; n < R::kWriters; ++n) {
      add_product(sum, others_[R::kReaders - 1 + n],
                  Memory<R>::get().pairs[reader][n][pair_index(i, j)].load(Side::kRight));
    }
  }

  // Adds what these readers, of tile i, give to a writer of tile j.
  LINATTN_DEVICE void add_readers(Floats& sum, int writer, int i, int j) const {
    const auto pairs = [&](int reader) {
      const auto& triangle = Memory<R>::get().pairs[reader][writer - R::kReaders];
      return triangle[pair_index(i, j)].load_transposed(Side::kRight);
    };
    add_product(sum, query_, pairs(0));
    if constexpr (R::kReaders == 2) add_product(sum, others_[0], pairs(1));
  }

 private:
  Split<R::kInputTerms> query_;
  Split<R::kValueTerms> others_[R::kRoles - 1];
  Floats rounded_[R::kRoles];
};

}  // namespace linattn::cuda::attention::gated::gradients
