// The gradients of a span's features and gates, for one warp's 16 channels. They are the rows of
// every tile here, and tokens are the columns.
//
// With M for the product of a reader's values with a writer's, and each term decayed:
//
//   reader i    dx = S values_i + sum over j < i of M_ij y_j
//   writer j    dy = dS values_j + sum over i > j of M_ij x_i
//   gate t      dg = <S, dS> + sum over all j of y_j (dS values_j)
//                            + sum over i >= t of (x_i dx_i - y_i dy_i)
//
// Features are decayed only from their tile's start or to its end. The tiles in between decay the
// sums, as in Horner's scheme. A pair that lies wholly from t on is in dg with both signs, and
// cancels to float32's precision, because both terms are made of the same rounded operands. A
// token's pair with itself and the last token's write do not decay, and dg leaves them out.
#pragma once

#include "cuda/attention/gated/computed/gradients/levels.cuh"
#include "cuda/attention/gated/computed/gradients/piece.cuh"

namespace linattn::cuda::attention::gated::gradients {

template <class R>
class ChannelGrads {
  using ByRole = Floats[R::kRoles];
  using Operands = TileOperands<R>;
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
#pragma unroll(R::kRemainders ? R::kTiles : 1)  // elsewhere it gains less than it costs to compile
    for (int tile = 0; tile < R::kTiles; ++tile) write_for_later_tiles(tile);
    gate_grad_ = {{sum_lanes<4>(gate_grad_.x[0]), sum_lanes<4>(gate_grad_.x[1])}};
#pragma unroll 1
    for (int tile = kLast; tile >= 0; --tile) finish_tile(tile);
  }

 private:
  // Gives tile j's writers to the readers of later tiles, and to the gradient of a gate after all.
  LINATTN_DEVICE void write_for_later_tiles(int j) {
    const TileDecay decay(Memory<R>::get().gates.load(j));
    const TileFeatures<R> features(map_, j, true);
    Operands operands;
#pragma unroll
    for (int role = R::kReaders; role < R::kRoles; ++role)
      operands.set(role, times(features.of(role), decay.until_end()));
    const RowValues whole = decay.whole();
    gate_grad_ = gate_grad_ * whole;
#pragma unroll
    for (int i = 0; i < R::kTiles; ++i) {
      if (i == j) {
#pragma unroll
        for (int role = R::kReaders; role < R::kRoles; ++role)
          gate_grad_.add_shares(times(operands.rounded(role), sums_[i][role]));
      } else if (i > j) {
#pragma unroll
        for (int role = 0; role < R::kReaders; ++role) {
          sums_[i][role] = times(sums_[i][role], whole);
          operands.add_writers(sums_[i][role], role, i, j);
        }
      }
    }
  }

  // Tiles take their turns from the last to the first, each in the last one's registers.
  LINATTN_DEVICE void finish_tile(int tile) {
    auto& gates = Memory<R>::get().gates;
    const TileDecay decay(gates.load(tile));
    const Floats factors[2] = {decay.since_start(), decay.until_end()};
    const TileFeatures<R> features(map_, tile, false);
    Operands operands;
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role)
      operands.set(role, times(features.of(role), factors[R::reads(role) ? 0 : 1]));

    ByRole& grads = sums_[kLast];
    const bool is_mild = decay.is_mild();
    add_own_tile(tile, is_mild, operands, is_mild ? decay.inverse_of_whole() : RowValues{});
    read_earlier_tiles(tile, operands, decay.whole());
    Floats terms = {};
#pragma unroll
    for (int role = 0; role < R::kRoles; ++role) {
      const Floats term = times(operands.rounded(role), grads[role]);
      terms = role == 0 ? term : R::reads(role) ? plus(terms, term) : minus(terms, term);
      grads[role] = times(grads[role], factors[R::reads(role) ? 0 : 1]);
    }
    if (!is_mild) Levels<R>::add(tile, features.again(), grads, terms);

    Floats gate_grads = sum_gate_terms(terms);
    if (!is_mild) {
      const Floats logs = gates.load(tile);
      gate_grads =
          Floats::of([&](int e) { return logs[e] < kLowestLog<float> ? 0 : gate_grads[e]; });
    }
    gates.store(tile, gate_grads);
    features.again().store_grads(grads, first_a_grad_);
  }

  // Moves the tile's sums to the last one's registers, and adds its own pairs if its decay is mild.
  LINATTN_DEVICE void add_own_tile(int tile, bool is_mild, const Operands& operands,
                                   const RowValues& inverse) {
    ByRole own = {};
    if (is_mild) {
#pragma unroll
      for (int role = 0; role < R::kRoles; ++role) {
        if (R::reads(role)) operands.add_writers(own[role], role, tile, tile);
        if (!R::reads(role)) operands.add_readers(own[role], role, tile, tile);
      }
    }
#pragma unroll
    for (int i = kLast; i >= 0; --i) {
      if (i != tile) continue;
#pragma unroll
      for (int role = 0; role < R::kRoles; ++role)
        sums_[kLast][role] = plus(sums_[i][role], times(own[role], inverse));
    }
  }

  // Gives this tile's readers to the writers of earlier tiles.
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

  FeatureMap map_;
  ByRole sums_[R::kTiles] = {};
  Floats state_products_ = {};  // S dS^T, for its diagonal
  RowValues gate_grad_ = {};    // of the gate after the tiles that are left
  RowValues first_a_grad_ = {};
};

}  // namespace linattn::cuda::attention::gated::gradients
