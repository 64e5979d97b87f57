// The gradients of a span's features and gates, for one warp's 16 channels. They are the rows of
// every tile here, and tokens are the columns.
//
// With M for the product of a reader's values with a writer's, and each term decayed:
//
//   reader i    dx = S values_i + sum over j < i of M_ij y_j
//   writer j    dy = dS values_j + sum over i > j of M_ij x_i
//   gate t      dg = <S, dS> + sum over j of y_j . (dS values_j) + sum over i >= t of (x dx - y
//   dy)_i
//
// Features are decayed only from their tile's start or to its end. The tiles in between decay the
// sums, as in Horner's scheme. A pair that lies wholly from t on is in dg with both signs, and
// cancels to float32's precision, because both terms are made of the same rounded operands. A
// token's pair with itself and the last token's write do not decay, and dg leaves them out.
#pragma once

#include "cuda/attention/gated/computed/features.cuh"
#include "cuda/attention/gated/computed/gradients/feed.cuh"
#include "cuda/attention/gated/computed/gradients/levels.cuh"

namespace linattn::cuda::attention::gated::gradients {

template <class R>
class ChannelGrads {
  using ByRole = Floats[R::kRoles];
  using ByInput = Floats[R::kInputs];
  static constexpr int kLast = R::kTiles - 1;

 public:
  LINATTN_DEVICE explicit ChannelGrads(FeatureMap map) : map_(map) {}

  // z is one more column of S. Its writers' values are 1, and its readers' are the biases.
  LINATTN_DEVICE void start_with_z(const RowValues& z, const RowValues& z_grad) {
#pragma unroll
    for (int i = 0; i < R::kTiles; ++i) {
      sums_[i][0] = times(z, of_tile(Memory<R>::get().biases, i));
      sums_[i][1] = times(z_grad);
    }
    state_products_ = times(z, z_grad);
  }

  template <bool kRounded>
  LINATTN_DEVICE void read_states(const Piece<R>& piece) {
    const Split<R::kStateTerms> states[2] = {piece.state(0), piece.state(1)};
    add_product(state_products_, states[0], states[1]);
    for_each_index<0, R::kRoles>([&]<int kRole> {
#pragma unroll
      for (int i = 0; i < R::kTiles; ++i) {
        add_product(sums_[i][kRole], states[R::reads(kRole) ? 0 : 1],
                    piece.template values<kRole, kRounded>(i, Side::kRight));
      }
    });
  }

  // Replaces the inputs and the gates in shared memory with their gradients.
  LINATTN_DEVICE void finish() {
    if (R::kDplr)
      first_a_grad_ = {{sums_[kLast][1][element(0, 3)], sums_[kLast][1][element(1, 3)]}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float diagonal =
          lane() / 4 % 2 == 0 ? state_products_[6 * half] : state_products_[6 * half + 1];
      gate_grad_.x[half] = lane() % 4 == lane() / 8 ? diagonal : 0;
    }
#pragma unroll 1
    for (int tile = 0; tile < R::kTiles; ++tile) write_for_later_tiles(tile);
    gate_grad_ = {{sum_lanes<4>(gate_grad_.x[0]), sum_lanes<4>(gate_grad_.x[1])}};
#pragma unroll 1
    for (int tile = kLast; tile >= 0; --tile) finish_tile(tile);
  }

 private:
  // A tile's decayed features.
  struct Operands {
    Split<R::kInputTerms> query;
    Split<R::kValueTerms> others[R::kRoles - 1];
    ByRole rounded;

    LINATTN_DEVICE void set(int role, const Floats& x) {
      if (role == 0) query = split_by_product<R::kInputTerms, Side::kLeft>(x);
      if (role > 0) others[role - 1] = split_by_product<R::kValueTerms, Side::kLeft>(x);
      rounded[role] = role == 0 ? as_rounded<R::kInputTerms>(x) : as_rounded<R::kValueTerms>(x);
    }

    // Adds what these writers, of tile j, give to a reader of tile i.
    LINATTN_DEVICE void add_writers(Floats& sum, int reader, int i, int j) const {
#pragma unroll
      for (int n = 0; n < R::kWriters; ++n) {
        add_product(sum, others[R::kReaders - 1 + n],
                    Memory<R>::get().pairs[reader][n][pair_index(i, j)].load(Side::kRight));
      }
    }

    // Adds what these readers, of tile i, give to a writer of tile j.
    LINATTN_DEVICE void add_readers(Floats& sum, int writer, int i, int j) const {
      const auto pairs = [&](int reader) {
        const auto& triangle = Memory<R>::get().pairs[reader][writer - R::kReaders];
        return triangle[pair_index(i, j)].load_transposed(Side::kRight);
      };
      add_product(sum, query, pairs(0));
      if constexpr (R::kReaders == 2) add_product(sum, others[0], pairs(1));
    }
  };

  LINATTN_DEVICE static ColumnValues of_tile(const float* tokens, int tile) {
    return load_channels(tokens + tile * kTile);
  }

  LINATTN_DEVICE static Floats feature_of(int role, int tile, const ByInput& mapped) {
    const auto& memory = Memory<R>::get();
    const float* scalars =
        R::reads(role) ? memory.scalars[role] : memory.pair_scalars[role - R::kReaders];
    return times(mapped[R::input_of(role)], of_tile(scalars, tile));
  }

  // Calls change(map) with a constant, if phi is elu or relu.
  template <class Change>
  LINATTN_DEVICE void with_map(Change change) const {
    if (R::kDplr) return;
    if (map_ == FeatureMap::kElu) change(FeatureMap::kElu);
    if (map_ == FeatureMap::kRelu) change(FeatureMap::kRelu);
  }

  // phi of the inputs, or of those that write.
  LINATTN_DEVICE void load(int tile, bool only_writers, ByInput& mapped) const {
    const int first = only_writers ? 1 : 0;
#pragma unroll
    for (int n = first; n < R::kInputs; n += first + 1)
      mapped[n] = times(Memory<R>::get().inputs[n].transposed_tile(tile, warp(), Side::kLeft));
    with_map([&](FeatureMap map) {
#pragma unroll
      for (int n = first; n < R::kInputs; ++n)
        mapped[n] = Floats::of([&](int e) { return feature<true>(map, mapped[n][e], 1.0F); });
    });
  }

  // Gives tile j's writers to the readers of later tiles, and to the gradient of a gate after all.
  LINATTN_DEVICE void write_for_later_tiles(int j) {
    const TileDecay decay(Memory<R>::get().gates.load(j));
    ByInput mapped;
    load(j, true, mapped);
    Operands operands;
#pragma unroll
    for (int role = R::kReaders; role < R::kRoles; ++role)
      operands.set(role, times(feature_of(role, j, mapped), decay.until_end()));
    const RowValues whole = decay.whole();
    gate_grad_ = {{gate_grad_.x[0] * whole.x[0], gate_grad_.x[1] * whole.x[1]}};
#pragma unroll
    for (int i = 0; i < R::kTiles; ++i) {
      if (i == j) {
#pragma unroll
        for (int role = R::kReaders; role < R::kRoles; ++role)
          add_row_dots(gate_grad_, operands.rounded[role], sums_[i][role]);
      } else if (i > j) {
#pragma unroll
        for (int role = 0; role < R::kReaders; ++role) {
          sums_[i][role] = times(sums_[i][role], whole);
          operands.add_writers(sums_[i][role], role, i, j);
        }
      }
    }
  }

  // The sums of this tile are the last of sums_, and those of the tile before it then take their
  // place.
  LINATTN_DEVICE void finish_tile(int tile) {
    auto& gates = Memory<R>::get().gates;
    const TileDecay decay(gates.load(tile));
    const Floats factors[2] = {decay.since_start(), decay.until_end()};
    ByInput mapped;
    load(tile, false, mapped);
    Operands operands;
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role)
      operands.set(role, times(feature_of(role, tile, mapped), factors[R::reads(role) ? 0 : 1]));

    ByRole& grads = sums_[kLast];
    const bool is_mild = decay.is_mild();
    if (is_mild) add_own_tile(tile, operands, decay.inverse_of_whole());
    read_earlier_tiles(tile, operands, decay.whole());
    Floats terms = {};
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) {
      const Floats term = times(operands.rounded[role], grads[role]);
      terms = role == 0 ? term : R::reads(role) ? plus(terms, term) : minus(terms, term);
      grads[role] = times(grads[role], factors[R::reads(role) ? 0 : 1]);
    }
    if (!is_mild) add_levels(tile, mapped, terms);

    Floats gate_grads = sum_gate_terms(terms);
    if (!is_mild) {
      const Floats logs = gates.load(tile);
      gate_grads =
          Floats::of([&](int e) { return logs[e] < kLowestLog<float> ? 0 : gate_grads[e]; });
    }
    gates.store(tile, gate_grads);
    store_input_grads(tile, mapped);
#pragma unroll
    for (int n = 0; n < kLast * R::kRoles; ++n) {
      if (n / R::kRoles == tile - 1) grads[n % R::kRoles] = sums_[n / R::kRoles][n % R::kRoles];
    }
  }

  LINATTN_DEVICE void add_own_tile(int tile, const Operands& operands, const RowValues& inverse) {
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) {
      Floats sum = {};
      if (R::reads(role)) operands.add_writers(sum, role, tile, tile);
      if (!R::reads(role)) operands.add_readers(sum, role, tile, tile);
      sums_[kLast][role] = plus(sums_[kLast][role], times(sum, inverse));
    }
  }

  LINATTN_DEVICE void read_earlier_tiles(int tile, const Operands& operands,
                                         const RowValues& whole) {
#pragma unroll
    for (int j = 0; j < kLast; ++j) {
      if (j >= tile) break;
#pragma unroll
      for (int role = R::kReaders; role < R::kRoles; ++role) {
        Floats& sum = sums_[j][role];
        sum = times(sum, whole);
        operands.add_readers(sum, role, tile, j);
      }
    }
  }

  LINATTN_DEVICE void add_levels(int tile, const ByInput& mapped, Floats& terms) {
    ByRole features;
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) features[role] = feature_of(role, tile, mapped);
    const TileDecay decay(Memory<R>::get().gates.load(tile));
    Levels<R>::add(tile, decay, features, sums_[kLast], terms);
  }

  // Each token's sum of the terms from it on.
  LINATTN_DEVICE Floats sum_gate_terms(const Floats& terms) {
    Floats grads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto term = [&](int m) { return terms[element(half, m)]; };
      const LaneSums quads = LaneSums::of<1, 4>((term(0) + term(1)) + (term(2) + term(3)));
      float sum = gate_grad_.x[half] + quads.after;
#pragma unroll
      for (int m = 3; m >= 0; --m) grads.x[element(half, m)] = sum += term(m);
      gate_grad_.x[half] += quads.total;
    }
    return grads;
  }

  // Adds each token's pairs with itself, and takes the gradients back through the scalars and phi.
  LINATTN_DEVICE void store_input_grads(int tile, const ByInput& mapped) const {
    auto& memory = Memory<R>::get();
    ByInput grads;
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) {
      const Floats grad = times(sums_[kLast][role], of_tile(memory.scalars[role], tile));
      Floats& sum = grads[R::input_of(role)];
      sum = R::kDelta && role == 2 ? plus(sum, grad) : grad;
    }
#pragma unroll
    for (int n = 0; n < R::kOwnReaders * R::kWriters; ++n) {
      const int reader = R::input_of(n / R::kWriters);
      const int writer = R::input_of(R::kReaders + n % R::kWriters);
      const ColumnValues own = of_tile(memory.own_pairs[n / R::kWriters][n % R::kWriters], tile);
      grads[reader] = plus(grads[reader], times(mapped[writer], own));
      grads[writer] = plus(grads[writer], times(mapped[reader], own));
    }
    if constexpr (R::kDplr) {
      if (tile == kLast && lane() % 4 == 3) {
        grads[kA].x[element(0, 3)] = first_a_grad_.x[0];
        grads[kA].x[element(1, 3)] = first_a_grad_.x[1];
      }
    }
    with_map([&](FeatureMap map) {
#pragma unroll
      for (int n = 0; n < R::kInputs; ++n) {
        grads[n] = Floats::of(
            [&](int e) { return input_grad(map, mapped[n][e], grads[n][e], 1.0F, 0.0F); });
      }
    });
    __syncwarp();  // all lanes have loaded the inputs
#pragma unroll
    for (int n = 0; n < R::kInputs; ++n)
      memory.inputs[n].store(tile, warp(), transposed(R::Half::from(grads[n])));
  }

  FeatureMap map_;
  ByRole sums_[R::kTiles] = {};
  Floats state_products_ = {};  // S dS^T, for its diagonal
  RowValues gate_grad_;         // of the gate after the tiles that are left
  RowValues first_a_grad_;
};

}  // namespace linattn::cuda::attention::gated::gradients
