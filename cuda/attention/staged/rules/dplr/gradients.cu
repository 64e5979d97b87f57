// RWKV-7's last stage: a block takes a chunk. Each warp first finds one triangle's gradient, and
// then those of q, k, a, b and the gates for 16 channels at a time. format.cuh has the equations.
#include "cuda/attention/staged/gradients.cuh"
#include "cuda/attention/staged/rules/dplr/levels.cuh"

namespace linattn::cuda::attention::staged {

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

  // gate_grads.cuh has the gates' terms. The term of a_t counts for token t - 1, since a_t reads
  // the state before gate t.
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
    // They are loaded again, so that they take no registers during read_states().
    in.load(problem_, Memory::get().chunk, live(), c);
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

template void ChunkKernels<DType::kBFloat16, Kind::kTwoWrites, true>::find_gradients(const Work&,
                                                                                     cudaStream_t);
template void ChunkKernels<DType::kFloat16, Kind::kTwoWrites, true>::find_gradients(const Work&,
                                                                                    cudaStream_t);

}  // namespace linattn::cuda::attention::staged
