// RWKV-7's rule (attention/rules/dplr.h) on tensor cores. With S the state before a chunk, every
// product decayed as its tokens lie apart, and a reading before its own token's gate:
//
//   prepare    P_k = tril(Q K^T)       P_b = tril(Q B^T)
//              A_k = tril(A K^T, -1)   A_b = tril(A B^T, -1)   M = A_b (I - A_b)^-1
//   sweep      U = (I + M) (A S + A_k V)          out = Q S + P_k V + P_b U     S += K^T V + B^T U
//   in reverse dU = (I + M)^T (B dS + P_b^T dO)   dV = K dS + P_k^T dO + A_k^T dU
//              dS += Q^T dO + A^T dU
//   gradients  dq, dk, da, db and the gates', from S and dS
//
// The records' Q, P_k and P_b include the scale.
#include "cuda/attention/tensor_core/staged/gradients.cuh"
#include "cuda/attention/tensor_core/staged/prepare.cuh"
#include "cuda/attention/tensor_core/staged/sweep.cuh"

namespace linattn::cuda::attention::staged {

template <DType kDType>
using Dplr = Variant<kDType, Kind::kTwoWrites, true>;

namespace dplr {

// The triangles, by reader and writer. The records have M in the place of A_b.
enum Pairs : std::uint8_t { kQK, kAB, kQB, kAK };

using Operand = Split<2>;

// 16 channels of a chunk.
template <class V>
struct Inputs {
  using Tiles = typename V::Half[2];
  Tiles q, k, a, b;

  LINATTN_DEVICE void load(const Problem& problem, const Chunk& chunk, LiveRows live, int c) {
    const auto of = [&](const Rows& rows) {
      return tensor_at<V>(rows, chunk.first_row(rows, chunk.keys), problem.key_dim)[c];
    };
    of(problem.query).load(live, q);
    of(problem.key).load(live, k);
    of(problem.low_rank.a).load(live, a);
    of(problem.low_rank.b).load(live, b);
  }
};

// One tile in one level of channel_decay.cuh. There each row either reads or writes, so one operand
// x holds q and k, and another, y, holds a and b.
template <int kReaders, int kWriters>
class LevelTile {
 public:
  LINATTN_DEVICE LevelTile(const Level<kReaders, kWriters>& level, int tile)
      : x_factors(level.reads(tile) ? level.reader_factors : level.writer_factors),
        size_(level.size),
        tile_(tile) {
    Floats before[1] = {x_factors};  // a's decay lacks its own gate
    if (level.reads(tile)) shift_rows<-1>(before, 1);
    y_factors = Floats::of([&](int e) {
      const float reader = (row_of(e) & (size_ - 1)) == 0 ? 1 : before[0][e];
      return reads(e) ? reader : x_factors[e];
    });
  }

  LINATTN_DEVICE bool reads(int e) const {
    return kReaders == kWriters ? (row_of(e) & size_) != 0 : tile_ == kReaders;
  }

  template <class V>
  LINATTN_DEVICE Operand x(const Inputs<V>& in) const {
    return mixed(in.q[tile_], in.k[tile_], x_factors);
  }
  template <class V>
  LINATTN_DEVICE Operand y(const Inputs<V>& in) const {
    return mixed(in.a[tile_], in.b[tile_], y_factors);
  }

  Floats x_factors;
  Floats y_factors;

 private:
  template <class Half>
  LINATTN_DEVICE Operand mixed(const Half& readers, Half rows, const Floats& factors) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) rows.pairs[n] = reads(2 * n) ? readers.pairs[n] : rows.pairs[n];
    return Operand::from(times(rows, factors));
  }

  int size_;
  int tile_;
};

// What lies over `gap` places below the diagonal, if the tile is on it.
LINATTN_DEVICE Floats below(int gap, bool is_diagonal, const Floats& tile) {
  return Floats::of(
      [&](int e) { return is_diagonal && column_of(e) + gap >= row_of(e) ? 0 : tile[e]; });
}

}  // namespace dplr

template <DType kDType>
class Preparation<Dplr<kDType>> {
  using V = Dplr<kDType>;
  using Inputs = dplr::Inputs<V>;
  using enum dplr::Pairs;

 public:
  LINATTN_DEVICE Preparation(const Work& work, const Chunk& chunk)
      : work_(work), problem_(work.problem), layout_(work.layout), chunk_(chunk) {}

  LINATTN_DEVICE void run() {
    const LiveRows live = chunk_.live_keys<V::kTiles>(problem_.mask);
    const ChannelGates<V> gates(problem_, chunk_.first_row(problem_.log_decay.rows, chunk_.keys),
                                live);
    if (lane() % 4 == 0) matrices().scalars.keys[lane() / 4] = live;
    typename V::Tiles logs;
    gates.load(0, logs);
#pragma unroll 1
    for (int c = 0; c < layout_.key_tiles; ++c) {
      Inputs in;
      in.load(problem_, chunk_, live, c);
      store_channels(part_at<float>(chunk_.record, layout_.decays) + c * kTile,
                     ChannelDecay::total(logs));
      ChannelDecay decay(logs);
      decay.for_each_level([&](const auto& level) { add_level(level, in); });
      gates.load(c + 1, logs);
      store_features(c, in, decay);
    }
    store_matrices();
  }

 private:
  LINATTN_DEVICE auto& matrices() const {
    return *part_at<typename V::Matrices>(chunk_.record, layout_.matrices);
  }

  template <int kI, int kJ>
  LINATTN_DEVICE void add_level(const Level<kI, kJ>& level, const Inputs& in) {
    const dplr::LevelTile readers(level, kI);
    const dplr::Operand x = readers.x(in);
    const dplr::Operand y = readers.y(in);
    dplr::Operand writers_x = x;
    dplr::Operand writers_y = y;
    if constexpr (kI != kJ) {
      const dplr::LevelTile writers(level, kJ);
      writers_x = writers.x(in);
      writers_y = writers.y(in);
      level.add_pairs(xy_[kJ][kI], writers_x, y);
    }
    level.add_pairs(xy_[kI][kJ], x, writers_y);
    level.add_pairs(xx_[pair_index(kI, kJ)], x, writers_x);
    level.add_pairs(yy_[pair_index(kI, kJ)], y, writers_y);
  }

  LINATTN_DEVICE void store_features(int c, const Inputs& in, ChannelDecay& decay) {
    const auto keys = [&](int part) { return part_at<typename V::Keys>(chunk_.record, part)[c]; };
    V::for_each_tile([&](int i) {
      add_row_dots(own_keys_[i], times(in.q[i]), times(in.k[i]));
      add_row_dots(own_second_keys_[i], times(in.q[i]), times(in.b[i]));
      if (work_.has_queries)
        part_at<typename V::Queries>(chunk_.record, 0)[c][i].store(
            times(in.q[i], decay.since_start[i], scale()));
      keys(layout_.writers)[i].store(times(in.k[i], decay.until_end[i]));
      keys(layout_.second_writers)[i].store(times(in.b[i], decay.until_end[i]));
    });
    shift_rows<-1>(decay.since_start, 1);
    V::for_each_tile(
        [&](int i) { keys(layout_.readers)[i].store(times(in.a[i], decay.since_start[i])); });
  }

  LINATTN_DEVICE void store_matrices() {
    auto& to = matrices().triangles;
    V::for_each_tile([&](int i) {
      V::for_each_tile([&](int j) {
        if (j > i) return;
        const auto scores = [&](const Floats& tile, const RowValues& own_shares) {
          const RowValues own = row_totals(own_shares);
          const Floats earlier = dplr::below(0, i == j, tile);
          return times(scale(), Floats::of([&](int e) {
                         return i == j && row_of(e) == column_of(e) ? own[e] : earlier[e];
                       }));
        };
        const int n = pair_index(i, j);
        to[kQK][n].store(scores(xx_[n], own_keys_[i]));
        to[kQB][n].store(scores(xy_[i][j], own_second_keys_[i]));
        const Floats later = Floats::of(
            [&](int e) { return i == j && column_of(e) <= row_of(e) ? 0 : xy_[j][i][e]; });
        to[kAK][n].store(transposed(dplr::Operand::from(later)));
        yy_[n] = dplr::below(0, i == j, yy_[n]);
      });
    });
    store_corrections<V>(yy_, [](int /*tile*/) { return ColumnValues{{-1, -1, -1, -1}}; }, to[kAB]);
  }

  LINATTN_DEVICE RowValues scale() const {
    return RowValues::all(static_cast<float>(problem_.scale));
  }

  const Work& work_;
  const Problem& problem_;
  const Layout& layout_;
  const Chunk& chunk_;

  // Sums over the channels so far.
  Floats xx_[V::kPairs] = {};             // P_k
  Floats yy_[V::kPairs] = {};             // A_b
  Floats xy_[V::kTiles][V::kTiles] = {};  // P_b below the diagonal, and A_k^T above it
  RowValues own_keys_[V::kTiles] = {};    // the diagonals of P_k and P_b, which are in no level
  RowValues own_second_keys_[V::kTiles] = {};
};

template <DType kDType, int kKeyTiles>
class ColumnSweep<Dplr<kDType>, kKeyTiles> : ColumnAccess<Dplr<kDType>, kKeyTiles> {
  using V = Dplr<kDType>;
  using Base = ColumnAccess<V, kKeyTiles>;
  using Base::operands, Base::store, Base::unmasked, Base::stretch_, Base::problem_, Base::active_;
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using Given = Split<V::kInputTerms>;
  using enum dplr::Pairs;
  using enum Sweep;

 public:
  LINATTN_DEVICE ColumnSweep(const Stretch& stretch, StateColumns<V, kKeyTiles>& state)
      : Base(stretch), state_(state) {}

  LINATTN_DEVICE void run() {
    if (stretch_.sweep == kReverse) return sweep_reverse();
    problem_.backward ? sweep_forward<false>() : sweep_forward<true>();
  }

 private:
  template <bool kReads>
  LINATTN_DEVICE void sweep_forward() {
    const bool records = !kReads && Base::work_.has_queries;
    auto feed = Base::template start_feed<kForward>(kReads);
    auto values = Base::template of_keys<kForward>(problem_.value);
    auto outs = Base::template of_keys<kForward>(problem_.out);
    Half next_values[V::kTiles];
    values.load(next_values);
    for (; feed.has_record(); feed.next_record()) {
      if (active_ && records) state_.record(feed.record(), kForward);

      Tiles u = {};
      Tiles out = {};
      const auto& readers = feed.readers();
      if (active_) state_.template read<V::kWriteTerms>(readers.tiles, u);
      const auto& queries = feed.queries();
      if (active_ && kReads) state_.template read<V::kStateTerms>(queries.tiles, out);

      const auto& matrices = feed.matrices();
      Given v[V::kTiles];
      dplr::Operand solved[V::kTiles];
      if (active_) {
        take(matrices, next_values, v);
        values.load(next_values);
        Base::template add_triangle<kForward>(u, v, matrices.triangles[kAK]);
        solve<kForward>(matrices, u, solved);
        if (records) record(feed.record(), 1, v, 0, solved);
        if (kReads) {
          Base::template add_triangle<kForward>(out, v, matrices.triangles[kQK]);
          Base::template add_triangle<kForward>(out, solved, matrices.triangles[kQB]);
          store(outs, out,
                [&](int i, const Half& tile) { return unmasked(matrices.scalars, i, tile); });
        }
      }

      const auto& writers = feed.writers();
      if (active_) state_.write(v, writers.tiles, writers.decays);
      const auto& second_writers = feed.second_writers();
      if (active_) state_.write(solved, second_writers.tiles, nullptr);
    }
  }

  LINATTN_DEVICE void sweep_reverse() {
    auto feed = Base::template start_feed<kReverse>(true);
    auto out_grads = Base::template of_keys<kReverse>(problem_.grad.out);
    auto value_grads = Base::template of_keys<kReverse>(problem_.grad.value);
    Half next_grads[V::kTiles];
    out_grads.load(next_grads);
    for (; feed.has_record(); feed.next_record()) {
      if (active_) state_.record(feed.record(), kReverse);

      Tiles du = {};
      Tiles dv = {};
      const auto& second_writers = feed.second_writers();
      if (active_) state_.template read<V::kValueTerms>(second_writers.tiles, du);
      const auto& writers = feed.writers();
      if (active_) state_.template read<V::kValueTerms>(writers.tiles, dv);

      const auto& matrices = feed.matrices();
      Given upstream[V::kTiles];
      dplr::Operand solved[V::kTiles];
      if (active_) {
        take(matrices, next_grads, upstream);
        out_grads.load(next_grads);
        Base::template add_triangle<kReverse>(du, upstream, matrices.triangles[kQB]);
        solve<kReverse>(matrices, du, solved);
        record(feed.record(), 0, upstream, 1, solved);
        Base::template add_triangle<kReverse>(dv, upstream, matrices.triangles[kQK]);
        Base::template add_triangle<kReverse>(dv, solved, matrices.triangles[kAK]);
        store(value_grads, dv,
              [&](int i, const Half& tile) { return unmasked(matrices.scalars, i, tile); });
      }

      const auto& queries = feed.queries();
      if (active_) state_.write(upstream, queries.tiles, queries.decays);
      const auto& readers = feed.readers();
      if (active_) state_.write(solved, readers.tiles, nullptr);
    }
  }

  LINATTN_DEVICE static void take(const typename V::Matrices& matrices,
                                  const Half (&rows)[V::kTiles], Given (&to)[V::kTiles]) {
    V::for_each_tile([&](int i) {
      to[i] = Given::from(times(transposed(unmasked(matrices.scalars, i, rows[i]))));
    });
  }

  // solved = (I + M) x, or in reverse with M^T.
  template <Sweep kSweep>
  LINATTN_DEVICE static void solve(const typename V::Matrices& matrices, Tiles& x,
                                   dplr::Operand (&solved)[V::kTiles]) {
    V::for_each_tile([&](int i) { solved[i] = dplr::Operand::from(x[i]); });
    Base::template add_triangle<kSweep>(x, solved, matrices.triangles[kAB]);
    V::for_each_tile([&](int i) { solved[i] = dplr::Operand::from(x[i]); });
  }

  LINATTN_DEVICE void record(std::byte* to, int given_place, const Given (&given)[V::kTiles],
                             int solved_place, const dplr::Operand (&solved)[V::kTiles]) const {
    V::for_each_tile([&](int i) {
      operands(to).given[given_place][i].store(given[i]);
      operands(to).writes[solved_place][i].store(solved[i]);
    });
  }

  StateColumns<V, kKeyTiles>& state_;
};

// A block takes a chunk. Each warp first finds one triangle's gradient, and then 16 channels at a
// time.
template <DType kDType>
class ChunkGradients<Dplr<kDType>> {
  using V = Dplr<kDType>;
  using Tiles = typename V::Tiles;
  using Memory = GradientMemory<V>;
  using Inputs = dplr::Inputs<V>;
  using enum dplr::Pairs;

  struct Grads {
    Tiles q = {}, k = {}, a = {}, b = {};
  };

 public:
  LINATTN_DEVICE ChunkGradients(const Work& work, const Chunk& chunk)
      : problem_(work.problem), layout_(work.layout), feed_(layout_, chunk.record) {
    if (thread_index() != 0) return;
    Memory::get().chunk = chunk;
    Memory::get().log_decays = {chunk.first_row(problem_.log_decay.rows, chunk.keys),
                                chunk.first_row(problem_.grad.log_decay, chunk.keys)};
  }

  LINATTN_DEVICE void run() {
    find_pair_grads();
    __syncthreads();
#pragma unroll 1
    for (int c = warp(); c < layout_.key_tiles; c += kBlockWarps) find_channels(c);
  }

 private:
  LINATTN_DEVICE static LiveRows live() { return Memory::get().scalars.keys[lane() / 4]; }
  LINATTN_DEVICE RowValues scale() const {
    return RowValues::all(static_cast<float>(problem_.scale));
  }

  // d(out) or dU, times V^T or U^T. A query's own token and the token before an a have no gate
  // between them, so those pairs go apart: the gates' gradients leave them out.
  LINATTN_DEVICE void find_pair_grads() {
    const bool of_queries = warp() == kQK || warp() == kQB;
    Floats sums[V::kPairs] = {};
#pragma unroll 1
    for (int tile = 0; tile < layout_.value_tiles; ++tile) {
      const auto& values = feed_.next().values;
      const auto add = [&](const auto& readers, const auto& writers) {
        V::for_each_tile([&](int i) {
          V::for_each_tile([&](int j) {
            if (j <= i)
              add_product(sums[pair_index(i, j)], readers[i].load_transposed(Side::kLeft),
                          writers[j].load_transposed(Side::kRight));
          });
        });
      };
      if (warp() == kQK) add(values.given[0], values.given[1]);
      if (warp() == kQB) add(values.given[0], values.writes[0]);
      if (warp() == kAK) add(values.writes[1], values.given[1]);
      if (warp() == kAB) add(values.writes[1], values.writes[0]);
    }
    float* undecayed = Memory::get().undecayed_grads[warp()];
    if (lane() == 0 && !of_queries) undecayed[0] = 0;
    const int gap = of_queries ? 0 : 1;
    V::for_each_tile([&](int i) {
      V::for_each_tile([&](int j) {
        if (j > i) return;
        const Floats tile = times(sums[pair_index(i, j)], of_queries ? scale() : RowValues::all(1));
        Memory::get().pair_grads[warp()][pair_index(i, j)].store(Floats::of([&](int e) {
          const int distance = (i - j) * kTile + row_of(e) - column_of(e);
          if (distance == gap) undecayed[i * kTile + row_of(e)] = tile[e];
          return distance > gap ? tile[e] : 0;
        }));
      });
    });
  }

  // gate_grads.cuh has the gates' terms. An a's belongs to the token before it.
  LINATTN_DEVICE void find_channels(int c) {
    Grads grads;
    ChannelGateGrads<V> gates;
    Inputs in;
    Tiles logs;
    in.load(problem_, Memory::get().chunk, live(), c);
    ChannelGates<V>(problem_, Memory::get().log_decays.input, live()).load(c, logs);
    gates.see(logs, live());
    ChannelDecay decay(logs);
    decay.for_each_level([&](const auto& level) { add_level(level, in, grads); });
    V::for_each_tile([&](int i) {
      gates.add(kEarlierGates, i, times(in.k[i]), negated(grads.k[i]));
      gates.add(kEarlierGates, i, times(in.b[i]), negated(grads.b[i]));
    });

    Grads reads;
    const ColumnValues state_products = read_states(c, reads);
    V::for_each_tile([&](int i) {
      grads.q[i] = plus(grads.q[i], times(reads.q[i], decay.since_start[i], scale()));
      reads.k[i] = times(reads.k[i], decay.until_end[i]);
      reads.b[i] = times(reads.b[i], decay.until_end[i]);
    });
    shift_rows<-1>(decay.since_start, 1);
    V::for_each_tile(
        [&](int i) { grads.a[i] = plus(grads.a[i], times(reads.a[i], decay.since_start[i])); });
    in.load(problem_, Memory::get().chunk, live(),
            c);  // again, to spare read_states() the registers
    Tiles a_terms;
    V::for_each_tile([&](int i) {
      a_terms[i] = times(in.a[i], grads.a[i]);
      gates.add(kEarlierGates, i, times(in.q[i]), grads.q[i]);
      gates.add(kLaterGates, i, times(in.k[i]), reads.k[i]);
      gates.add(kLaterGates, i, times(in.b[i]), reads.b[i]);
      grads.k[i] = plus(grads.k[i], reads.k[i]);
      grads.b[i] = plus(grads.b[i], reads.b[i]);
    });
    shift_rows<1>(a_terms, 0);
    V::for_each_tile(
        [&](int i) { gates.add(kEarlierGates, i, a_terms[i], times(RowValues::all(1))); });
    if (problem_.grad.log_decay) gates.store(problem_, c, state_products);

    add_undecayed_pairs(in.k, kQK, kAK, in, grads, grads.k);
    add_undecayed_pairs(in.b, kQB, kAB, in, grads, grads.b);
    store(problem_.grad.query, c, grads.q);
    store(problem_.grad.key, c, grads.k);
    store(problem_.grad.low_rank.a, c, grads.a);
    store(problem_.grad.low_rank.b, c, grads.b);
  }

  template <int kI, int kJ>
  LINATTN_DEVICE static void add_level(const Level<kI, kJ>& level, const Inputs& in, Grads& grads) {
    // Tile i takes its gradients from tile j's operands.
    const auto add = [&](int i, int j) {
      // Where i reads, the pairs of one triangle. Where it writes, those of the other.
      const auto pairs = [&](int as_reader, int as_writer) {
        const auto& triangles = Memory::get().pair_grads;
        dplr::Operand both = {};
        if (j <= i) both = triangles[as_reader][pair_index(i, j)].load(Side::kLeft);
        if (i <= j)
          both = joined(both, triangles[as_writer][pair_index(j, i)].load_transposed(Side::kLeft));
        return level.own_pairs(both);
      };
      const dplr::LevelTile other(level, j);
      Floats dx = {};
      Floats dy = {};
      const dplr::Operand x = transposed(other.x(in));
      add_product(dx, pairs(kQK, kQK), x);
      add_product(dy, pairs(kAK, kQB), x);
      const dplr::Operand y = transposed(other.y(in));
      add_product(dx, pairs(kQB, kAK), y);
      add_product(dy, pairs(kAB, kAB), y);
      const dplr::LevelTile own = i == j ? other : dplr::LevelTile(level, i);
#pragma unroll
      for (int e = 0; e < kPerLane; ++e) {
        if (own.reads(e)) {
          grads.q[i].x[e] += dx[e] * own.x_factors[e];
          grads.a[i].x[e] += dy[e] * own.y_factors[e];
        } else {
          grads.k[i].x[e] += dx[e] * own.x_factors[e];
          grads.b[i].x[e] += dy[e] * own.y_factors[e];
        }
      }
    };
    add(kI, kJ);
    if constexpr (kI != kJ) add(kJ, kI);
  }

  // Of two tiles of which each is +0 wherever the other is not.
  LINATTN_DEVICE static dplr::Operand joined(dplr::Operand tile, const dplr::Operand& other) {
#pragma unroll
    for (int n = 0; n < 8; ++n) tile.terms[n / 4].pairs[n % 4] |= other.terms[n / 4].pairs[n % 4];
    return tile;
  }

  // d(out) S^T, V dS^T, dU S^T and U dS^T. It returns <S, dS>, decayed.
  LINATTN_DEVICE ColumnValues read_states(int c, Grads& reads) {
    Floats products = {};
#pragma unroll 1
    for (int tile = 0; tile < layout_.value_tiles; ++tile) {
      const auto& [values, states] = feed_.next();
      const auto state = states.tiles[0][warp()].load_transposed(Side::kRight);
      const auto grad = states.tiles[1][warp()].load_transposed(Side::kRight);
      add_product(products, grad, state);
#pragma unroll
      for (int i = 0; i < V::kTiles; ++i) {
        add_product(reads.q[i], values.given[0][i].load_transposed(Side::kLeft), state);
        add_product(reads.k[i], values.given[1][i].load_transposed(Side::kLeft), grad);
        add_product(reads.a[i], values.writes[1][i].load_transposed(Side::kLeft), state);
        add_product(reads.b[i], values.writes[0][i].load_transposed(Side::kLeft), grad);
      }
    }
    const float* decays = part_at<float>(Memory::get().chunk.record, layout_.decays);
    return ColumnValues::diagonal_of(times(products, load_channels(decays + c * kTile)));
  }

  // Those of k or of b, with their own token's q and the next token's a.
  LINATTN_DEVICE static void add_undecayed_pairs(const typename Inputs::Tiles& writers, int with_q,
                                                 int with_a, const Inputs& in, Grads& grads,
                                                 Tiles& writer_grads) {
    const auto of = [](int pairs, int i) {
      return RowValues::load(Memory::get().undecayed_grads[pairs] + i * kTile);
    };
    Tiles previous;
    Tiles next;
    V::for_each_tile([&](int i) {
      previous[i] = times(writers[i]);
      next[i] = times(in.a[i], of(with_a, i));
    });
    shift_rows<-1>(previous, 0);
    shift_rows<1>(next, 0);
    V::for_each_tile([&](int i) {
      grads.q[i] = plus(grads.q[i], times(writers[i], of(with_q, i)));
      grads.a[i] = plus(grads.a[i], times(previous[i], of(with_a, i)));
      writer_grads[i] = plus(plus(writer_grads[i], times(in.q[i], of(with_q, i))), next[i]);
    });
  }

  LINATTN_DEVICE void store(const Rows& rows, int c, const Tiles& grads) const {
    const Chunk& chunk = Memory::get().chunk;
    typename Inputs::Tiles rounded;
    V::for_each_tile([&](int i) { rounded[i] = live().keep(i, V::Half::from(grads[i])); });
    tensor_at<V>(rows, chunk.first_row(rows, chunk.keys), problem_.key_dim)[c].store(
        chunk.keys.rows(), rounded);
  }

  const Problem& problem_;
  const Layout& layout_;
  GradientFeed<V> feed_;
};

template struct ChunkKernels<DType::kBFloat16, Kind::kTwoWrites, true>;
template struct ChunkKernels<DType::kFloat16, Kind::kTwoWrites, true>;
template void launch_sweeps<DType::kBFloat16, Kind::kTwoWrites, true>(const Work&, const Sweeps&,
                                                                      cudaStream_t);
template void launch_sweeps<DType::kFloat16, Kind::kTwoWrites, true>(const Work&, const Sweeps&,
                                                                     cudaStream_t);

}  // namespace linattn::cuda::attention::staged
