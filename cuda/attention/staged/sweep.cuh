// The second stage: a warp takes 16 columns of the state through a sequence's chunks in a slab.
// format.h has the equations. Here all is transposed: rows are values, and columns are tokens.
#pragma once

#include <array>

#include "cuda/attention/staged/column_access.cuh"
#include "cuda/attention/staged/state.cuh"

namespace linattn::cuda::attention::staged {

template <class V, int kKeyTiles>
class ColumnSweep : ColumnAccess<V, kKeyTiles> {
  using Base = ColumnAccess<V, kKeyTiles>;
  using Base::operands, Base::store, Base::unmasked;
  using Base::stretch_, Base::work_, Base::problem_, Base::active_;
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using TokenScalars = typename V::TokenScalars;
  using Write = Split<V::kWriteTerms>;
  static constexpr int kTiles = V::kTiles;

 public:
  LINATTN_DEVICE ColumnSweep(const Stretch& stretch, StateColumns<V, kKeyTiles>& state)
      : Base(stretch), state_(state) {}

  LINATTN_DEVICE void run() {
    if (stretch_.sweep == Sweep::kReverse) return sweep_reverse();
    if constexpr (!V::kQuotient) {
      if (problem_.backward) return sweep_forward<false>();
    }
    sweep_forward<true>();
  }

 private:
  // With kReads the queries read the state. That gives the output, or for z's tile and in a
  // backward pass the sums of Layout::dots.
  template <bool kReads>
  LINATTN_DEVICE void sweep_forward() {
    const bool records = (V::kQuotient || !kReads) && work_.has_queries;
    const bool reads = kReads && (!V::kQuotient || work_.has_queries);
    auto feed = Base::template start_feed<Sweep::kForward>(reads);
    auto values = Base::template of_keys<Sweep::kForward>(problem_.value);
    auto outs =
        Base::template of_queries<Sweep::kForward>(V::kQuotient ? problem_.grad.out : problem_.out);
    Half next_values[kTiles];
    values.load(next_values);
    for (; feed.has_record(); feed.next_record()) {
      if (active_ && records) state_.record(feed.record(), Sweep::kForward);
      Half out_grads[kTiles];
      if (V::kQuotient) outs.load(out_grads);

      // Read the state.
      Tiles recalled = {};
      Tiles out = {};
      if constexpr (V::kErases) {
        const auto& readers = feed.readers();
        if (active_) state_.template read<V::kWriteTerms>(readers.tiles, recalled);
      }
      const auto& query_piece = feed.queries();
      if (active_ && reads) state_.template read<V::kStateTerms>(query_piece.tiles, out);

      // Find what the tokens write, and read that too.
      const auto& matrices = feed.matrices();
      const TokenScalars& scalars = matrices.scalars;
      Write writes[kTiles];
      if (active_) {
        Tiles written;
        V::for_each_tile([&](int i) {
          written[i] = times(transposed(unmasked(scalars, i, with_ones(next_values[i]))));
        });
        if constexpr (V::kErases) {
          V::for_each_tile([&](int i) {
            written[i] = minus(written[i], times(recalled[i], of(scalars.key_reads, i)));
          });
          correct<Sweep::kForward>(matrices, written);
        }
        if (records && !is_z())
          V::for_each_tile([&](int i) { operands(feed.record()).writes[0][i].store(written[i]); });
        V::for_each_tile([&](int i) {
          if (V::kErases) written[i] = times(written[i], of(scalars.betas, i));
          writes[i] = Write::from(times(written[i], of(scalars.key_writes, i)));
        });
        if (reads) {
          V::for_each_tile([&](int i) { out[i] = times(out[i], of(scalars.query_reads, i)); });
          Base::template add_triangle<Sweep::kForward>(out, written,
                                                       matrices.triangles[V::kScores]);
          if (V::kQuotient || is_z()) {
            record_dots(feed.record(), out, out_grads);
          } else {
            V::for_each_tile([&](int i) { out[i] = times(out[i], of(scalars.weight, i)); });
            store(outs, out, [](int, const Half& tile) { return tile; });
          }
        }
        values.load(next_values);
      }

      if (V::kRemainders && active_ && records && scalars.has_remainders())
        state_.record_remainder(feed.record(), Sweep::kForward);

      // Update the state.
      const auto& writers = feed.writers();
      if (active_) state_.write(writes, writers.tiles, writers.decays);
    }
  }

  LINATTN_DEVICE void sweep_reverse() {
    auto feed = Base::template start_feed<Sweep::kReverse>(true);
    auto out_grads = Base::template of_queries<Sweep::kReverse>(problem_.grad.out);
    auto value_grads = Base::template of_keys<Sweep::kReverse>(problem_.grad.value);
    Half next_grads[kTiles];
    out_grads.load(next_grads);
    for (; feed.has_record(); feed.next_record()) {
      if (active_) state_.record(feed.record(), Sweep::kReverse);

      // Read the state's gradient.
      Tiles grads = {};
      const auto& writers = feed.writers();
      if (active_) state_.template read<V::kValueTerms>(writers.tiles, grads);

      // Add what the chunk's own queries give.
      const auto& matrices = feed.matrices();
      const TokenScalars& scalars = matrices.scalars;
      Write query_writes[kTiles];
      Write erasures[kTiles];
      if (active_) {
        const bool has_values = !(V::kQuotient && is_z());
        Tiles weighted;
        V::for_each_tile([&](int i) {
          const Floats upstream =
              has_values ? times(transposed(next_grads[i])) : first_row(of(scalars.bias, i));
          if (has_values) operands(feed.record()).given[0][i].store(upstream);
          weighted[i] = times(upstream, of(scalars.weight, i));
          query_writes[i] = Write::from(times(weighted[i], of(scalars.query_reads, i)));
          grads[i] = times(grads[i], of(scalars.key_writes, i));
        });
        Base::template add_triangle<Sweep::kReverse>(grads, weighted,
                                                     matrices.triangles[V::kScores]);
        if constexpr (V::kErases) {
          correct<Sweep::kReverse>(matrices, grads);
          V::for_each_tile([&](int i) {
            operands(feed.record()).writes[1][i].store(grads[i]);
            grads[i] = times(grads[i], of(scalars.betas, i));
            erasures[i] = Write::from(negated(times(grads[i], of(scalars.key_reads, i))));
          });
        }
        store(value_grads, grads,
              [&](int i, const Half& tile) { return unmasked(scalars, i, tile); });
        out_grads.load(next_grads);
      }

      if (V::kRemainders && active_ && scalars.has_remainders())
        state_.record_remainder(feed.record(), Sweep::kReverse);

      // Update the state's gradient.
      const auto& query_piece = feed.queries();
      if (active_) state_.write(query_writes, query_piece.tiles, query_piece.decays);
      if constexpr (V::kErases) {
        const auto& readers = feed.readers();
        if (active_) state_.write(erasures, readers.tiles, nullptr);
      }
    }
  }

  // Turns R into r, or D into du.
  template <Sweep kSweep>
  LINATTN_DEVICE static void correct(const typename V::Matrices& matrices, Tiles& x) {
    Tiles contents;
    V::for_each_tile(
        [&](int i) { contents[i] = negated(times(x[i], of(matrices.scalars.betas, i))); });
    Base::template add_triangle<kSweep>(x, contents, matrices.triangles[V::kCorrections]);
  }

  LINATTN_DEVICE void record_dots(std::byte* record, const Tiles& out,
                                  const Half (&out_grads)[kTiles]) const {
    float* to = part_at<float[V::kChunk]>(record, work_.layout.dots)[stretch_.value_tile];
    V::for_each_tile([&](int i) {
      ColumnValues dots{{out[i][0], out[i][1], out[i][4], out[i][5]}};
      if (V::kQuotient && !is_z()) {
        const Floats products = times(out[i], transposed(out_grads[i]));
        dots = ColumnValues::sums([&](int e) { return products[e]; });
      }
      if (lane() < 4) dots.store(to + i * kTile);
    });
  }

  LINATTN_DEVICE bool is_z() const { return !V::kErases && state_.is_z(); }

  // z's values, in the first channel of a tile that has loaded none.
  LINATTN_DEVICE Half with_ones(Half values) const {
    const std::uint32_t one = is_z() && reread::lane() % 4 == 0 ? pack<V::kDType>(1, 0) : 0;
    values.pairs[0] |= one;
    values.pairs[1] |= one;
    return values;
  }

  LINATTN_DEVICE static Floats first_row(const ColumnValues& row) {
    const bool is_first = reread::lane() < 4;
    return Floats::of([&](int e) { return e / 2 % 2 == 0 && is_first ? row[e] : 0; });
  }

  LINATTN_DEVICE static ColumnValues of(const float* scalars, int tile) {
    return ColumnValues::load(scalars + tile * kTile);
  }

  StateColumns<V, kKeyTiles>& state_;
};

template <class V, int kKeyTiles>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sweep_kernel(const __grid_constant__ Work work, const __grid_constant__ Sweeps sweeps) {
  const Stretch stretch = Stretch::of_warp(work, sweeps, V::kChunk);
  if (!stretch.exists()) return;
  StateColumns<V, kKeyTiles> state(work, stretch.value_tile);
  stretch.open(state);
  ColumnSweep<V, kKeyTiles>(stretch, state).run();
  Stretch::of_warp(work, sweeps, V::kChunk).close(state);  // anew, to spare the loop's registers
}

template <class V, int kKeyTiles>
void launch_width(const Work& work, const Sweeps& sweeps, cudaStream_t stream) {
  const Grid grid{sweeps.blocks(work, work.most_sequences()), kBlockThreads,
                  Pieces<V, kKeyTiles>::Slots::kBytes};
  launch(sweep_kernel<V, kKeyTiles>, grid, stream, work, sweeps);
}

template <DType kDType, Kind kKind, bool kPerChannel>
void launch_sweeps(const Work& work, const Sweeps& sweeps, cudaStream_t stream) {
  using V = Variant<kDType, kKind, kPerChannel>;
  const std::array widths{launch_width<V, 4>, launch_width<V, 8>, launch_width<V, 12>,
                          launch_width<V, 16>};
  widths.at(work.layout.key_tiles * kTile / kWidthStep - 1)(work, sweeps, stream);
}

}  // namespace linattn::cuda::attention::staged
