// The state during a sweep: M^T in float32 registers, 16 of its rows in each warp, and z beside it.
// So a warp computes the transposed result for its 16 channels on its own.
#pragma once

#include "cuda/attention/fused/layout.cuh"
#include "cuda/attention/state.cuh"

namespace linattn::cuda::attention {

template <class V>
class RegisterState {
  using S = typename V::Shape;
  using Half = typename V::Half;
  using WideOperand = typename V::WideOperand;
  using ContentTiles = typename V::ContentTiles;
  static constexpr Role kRole = V::kRole;
  // The cheapest operand that holds a chunk's features.
  template <bool kLogs>
  using Narrowest = std::conditional_t<kLogs, WideOperand, Half>;

 public:
  LINATTN_DEVICE explicit RegisterState(const Problem& problem) : problem_(problem) {}

  // Where the state lies before and after a sweep, and while a centre is chosen.
  LINATTN_DEVICE static State<float> in_shared_memory() {
    return {&shared().kv[0][0], S::kWidth + 1, 1, shared().z, shared().centre,
            shared().survival,  shared().norms};
  }

  // From there, after a barrier. It ends with one.
  LINATTN_DEVICE void load() {
    for_each_element([&](float& element, int k, int v, int) {
      if (k < problem_.key_dim && v < problem_.value_dim) element = shared().kv[k][v];
    });
    z_ = RowValues::load(shared().z + reread::warp() * kTile);
    __syncthreads();
  }

  // To there. It starts with a barrier.
  LINATTN_DEVICE State<float> store() {
    __syncthreads();
    for_each_element([&](float element, int k, int v, int) { shared().kv[k][v] = element; });
    store_z();
    return in_shared_memory();
  }

  // Moves to the span's centre as State::enter() does, but shifts the state in its registers. Both
  // roles that take spans have key channels in their rows.
  LINATTN_DEVICE void enter(const Work& work, const Route& route, const Span& span) {
    float* centre = stored_centre<float>(work.plan, route, span);
    if (V::kSweep == Sweep::kForward) store().choose_centre(problem_, route.task, span, centre);
    if (const int v = reread::thread_index(); v < S::kWidth) {
      const float next = v < problem_.value_dim ? centre[v] : 0;
      shared().centre_change[v] = next - shared().centre[v];
      shared().centre[v] = next;
    }
    __syncthreads();
    RowValues z_change = {};
    for_each_element([&](float& element, int, int v, int e) {
      const float change = shared().centre_change[v];
      if (V::kSweep == Sweep::kForward) element -= z_[e] * change;
      if (V::kSweep == Sweep::kReverse) z_change.x[e / 2 % 2] += element * change;
    });
    if (V::kSweep == Sweep::kReverse)
      z_ = {{z_.x[0] + sum_lanes<4>(z_change.x[0]), z_.x[1] + sum_lanes<4>(z_change.x[1])}};
  }

  // result^T = M^T readers^T; dk also takes dz. For the output's denominators it shares z.
  template <bool kLogs>
  LINATTN_DEVICE void read(Stage<V>& stage, typename V::Accumulators& result) const {
    // dq always takes two terms: what centring leaves of the values' mean still cancels in it.
    using StateOperand = Terms<WideOperand, kRole == Role::kQueryGrad ? 2 : 1>;
    if (kRole == Role::kOutput && problem_.normalize) store_z();
    if (kRole == Role::kKeyGrad) S::for_each_tile([&](int i) { result[i] = z_tile(); });
    for_each_column_tile<kLogs>([&](int c) {
      const auto state = StateOperand::from(tiles_[c]);
      S::for_each_tile([&](int i) {
        const auto readers = expanded<kLogs, V::kReader>(stage.readers.tile(i, c, Side::kRight));
        add_product(result[i], state, WideOperand::from(readers));
      });
    });
  }

  // M^T += (weights contents)^T selectors, and the same for z, except in dq's sweep.
  template <bool kLogs>
  LINATTN_DEVICE void write(Stage<V>& stage, const ContentTiles& contents) {
    if constexpr (V::kSweep == Sweep::kReverse) {
      write_with_weights<kLogs>(stage, contents);
    } else {
      if (kRole == Role::kOutput && problem_.normalize) {
        S::for_each_tile([&](int j) {
          add_keys_to_z<kLogs>(stage.selectors.transposed_tile(j, warp(), Side::kLeft));
        });
      }
      Narrowest<kLogs> operands[S::kTokenTiles];
      S::for_each_tile([&](int j) {
        operands[j] = Narrowest<kLogs>::from(expanded<kLogs, V::kContent>(contents[j]));
      });
      add_writes<kLogs>(stage, operands);
    }
  }

  // In dq's sweep, whose contents are the keys: shares z as each token reads it, and adds the keys.
  // A token's z is a product too, of the keys with a triangle of ones.
  template <bool kLogs, bool kReads, bool kWrites>
  LINATTN_DEVICE void advance_z(const ContentTiles& keys) {
    if (!problem_.normalize) return;
    const Floats triangle =
        Floats::of([](int e) { return column_of(e) <= row_of(e) ? 1.0F : 0.0F; });
    S::for_each_tile([&](int i) {
      Floats z = z_tile();
      if (kReads && kWrites)
        add_product(z, expanded<kLogs, Input::kKey>(keys[i]), Narrowest<kLogs>::from(triangle));
      if (kReads) shared().sweep.token_z.store_transposed(i, z);
      if (kWrites) add_keys_to_z<kLogs>(keys[i]);
    });
  }

 private:
  LINATTN_DEVICE static SharedMemory<V>& shared() { return SharedMemory<V>::get(); }

  LINATTN_DEVICE void store_z() const { z_.store(shared().z + warp() * kTile); }

  // Calls visit(element, k, v, its place e in its tile) for this lane's part of the state.
  template <class Visit>
  LINATTN_DEVICE void for_each_element(Visit visit) {
    const int first_row = reread::warp() * kTile;
    const int rows[] = {first_row + reread::row_of(0), first_row + reread::row_of(2)};
    const int first_column = reread::column_of(0);
#pragma unroll
    for (int c = 0; c < S::kWarps; ++c) {
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        const int row = rows[e / 2 % 2];
        const int column = first_column + c * kTile + e % 2 + e / 4 * 8;
        visit(tiles_[c].x[e], transposes_state(kRole) ? row : column,
              transposes_state(kRole) ? column : row, e);
      }
    }
  }

  // Calls visit(c) for the state's tiles, but skips 64 columns that are all padding. The branch
  // also keeps the compiler from loading the operands of all tiles at once, which makes it spill.
  // Logs take more registers, so with them each tile has such a branch.
  template <bool kLogs, class Visit>
  LINATTN_DEVICE void for_each_column_tile(Visit visit) const {
    constexpr int kGroup = kLogs ? 1 : 64 / kTile;
#pragma unroll
    for (int first = 0; first < S::kWarps; first += kGroup) {
      if (first > 0 && first * kTile >= width_of(problem_, V::kSelector)) break;
#pragma unroll
      for (int c = first; c < first + kGroup; ++c) visit(c);
    }
  }

  // z in every column.
  LINATTN_DEVICE Floats z_tile() const {
    return Floats::of([&](int e) { return z_[e]; });
  }

  template <bool kLogs>
  LINATTN_DEVICE void write_with_weights(Stage<V>& stage, const ContentTiles& contents) {
    WideOperand weighted[S::kTokenTiles];
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      const float* weights = stage.weights + j * kTile;
      const auto content = expanded<kLogs, V::kContent>(contents[j]);
      weighted[j] =
          WideOperand::from(Floats::of([&](int e) { return content[e] * weights[column_of(e)]; }));
    }
    if (kRole == Role::kKeyGrad && problem_.normalize) {
      z_.add_sums([&](int e) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < S::kTokenTiles; ++j)
          sum += weighted[j][e] * stage.biases[j * kTile + column_of(e)];
        return sum;
      });
    }
    add_writes<kLogs>(stage, weighted);
  }

  // The writes are summed from zero, then joined. Tensor cores cut each product off at the
  // precision of the sum that it enters, which in a large state would be a bias that grows with the
  // length.
  template <bool kLogs, class Operand>
  LINATTN_DEVICE void add_writes(Stage<V>& stage, const Operand (&contents)[S::kTokenTiles]) {
    for_each_column_tile<kLogs>([&](int c) {
      Floats sum = {};
#pragma unroll
      for (int j = 0; j < S::kTokenTiles; ++j) {
        const Half selectors = stage.selectors.transposed_tile(j, c, Side::kRight);
        add_product(sum, contents[j], Operand::from(expanded<kLogs, V::kSelector>(selectors)));
      }
      tiles_[c] = Floats::of([&](int e) { return tiles_[c][e] + sum[e]; });
    });
  }

  // A sum over tokens is a product too, with ones.
  template <bool kLogs>
  LINATTN_DEVICE void add_keys_to_z(const Half& keys) {
    Floats sums = {};
    const auto ones = Narrowest<kLogs>::from(Floats::of([](int) { return 1.0F; }));
    add_product(sums, expanded<kLogs, Input::kKey>(keys), ones);
    z_.x[0] += sums[0];
    z_.x[1] += sums[2];
  }

  const Problem& problem_;
  Floats tiles_[S::kWarps] = {};
  RowValues z_ = {};  // of this warp's 16 key channels
};

}  // namespace linattn::cuda::attention
