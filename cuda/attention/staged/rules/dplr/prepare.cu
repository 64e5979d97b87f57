// RWKV-7's first stage: a warp finds a chunk's four triangles. format.cuh has the equations.
#include "cuda/attention/staged/prepare.cuh"
#include "cuda/attention/staged/rules/dplr/levels.cuh"

namespace linattn::cuda::attention::staged {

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
  // Zeroes a tile of the triangle on and above the chunk's diagonal, if that crosses it.
  LINATTN_DEVICE static Floats below_diagonal(bool is_crossed, const Floats& tile) {
    return Floats::of([&](int e) { return is_crossed && column_of(e) >= row_of(e) ? 0 : tile[e]; });
  }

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
          const Floats earlier = below_diagonal(i == j, tile);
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
        yy_[n] = below_diagonal(i == j, yy_[n]);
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

template void ChunkKernels<DType::kBFloat16, Kind::kTwoWrites, true>::prepare(const Work&,
                                                                              cudaStream_t);
template void ChunkKernels<DType::kFloat16, Kind::kTwoWrites, true>::prepare(const Work&,
                                                                             cudaStream_t);

}  // namespace linattn::cuda::attention::staged
