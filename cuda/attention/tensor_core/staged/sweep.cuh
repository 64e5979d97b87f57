// The second stage: a warp takes 16 columns of the state through a sequence's chunks in a slab.
// format.h has the equations. Here all is transposed: rows are values, and columns are tokens.
#pragma once

#include <array>

#include "cuda/attention/tensor_core/staged/cursor.cuh"
#include "cuda/attention/tensor_core/staged/feed.cuh"
#include "cuda/attention/tensor_core/staged/state.cuh"
#include "cuda/attention/tensor_core/staged/stretch.cuh"

namespace linattn::cuda::attention::staged {

template <class V, int kKeyTiles>
class ColumnSweep {
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using TokenScalars = typename V::TokenScalars;
  using Write = Split<V::kWriteTerms>;
  static constexpr int kTiles = V::kTiles;

 public:
  LINATTN_DEVICE ColumnSweep(const Stretch& stretch, StateColumns<V, kKeyTiles>& state)
      : stretch_(stretch),
        work_(stretch.work),
        problem_(work_.problem),
        active_(stretch.active),
        state_(state) {}

  LINATTN_DEVICE void run() {
    if (stretch_.sweep == Sweep::kReverse) return sweep_reverse();
    if constexpr (!V::kQuotient) {
      if (problem_.backward) return sweep_forward<false>();
    }
    sweep_forward<true>();
  }

 private:
  // One that kReads finds the output, or with z or in a backward pass the record's dots.
  template <bool kReads>
  LINATTN_DEVICE void sweep_forward() {
    const bool records = (V::kQuotient || !kReads) && work_.has_queries;
    const bool reads = kReads && (!V::kQuotient || work_.has_queries);
    auto feed = start_feed<Sweep::kForward>(reads);
    auto values = of_keys<Sweep::kForward>(problem_.value);
    auto outs = of_queries<Sweep::kForward>(V::kQuotient ? problem_.grad.out : problem_.out);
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
        for_each_tile([&](int i) {
          written[i] = times(transposed(unmasked(scalars, i, with_ones(next_values[i]))));
        });
        if constexpr (V::kErases) {
          for_each_tile([&](int i) {
            written[i] = minus(written[i], times(recalled[i], of(scalars.key_reads, i)));
          });
          correct<Sweep::kForward>(matrices, written);
        }
        if (records && !is_z())
          for_each_tile([&](int i) { operands(feed.record()).writes[0][i].store(written[i]); });
        for_each_tile([&](int i) {
          if (V::kErases) written[i] = times(written[i], of(scalars.strength, i));
          writes[i] = Write::from(times(written[i], of(scalars.key_writes, i)));
        });
        if (reads) {
          for_each_tile([&](int i) { out[i] = times(out[i], of(scalars.query_reads, i)); });
          add_triangle<Sweep::kForward>(out, written, matrices.triangles[V::kScores]);
          if (V::kQuotient || is_z()) {
            record_dots(feed.record(), out, out_grads);
          } else {
            for_each_tile([&](int i) { out[i] = times(out[i], of(scalars.weight, i)); });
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
    auto feed = start_feed<Sweep::kReverse>(true);
    auto out_grads = of_queries<Sweep::kReverse>(problem_.grad.out);
    auto value_grads = of_keys<Sweep::kReverse>(problem_.grad.value);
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
        for_each_tile([&](int i) {
          const Floats upstream =
              has_values ? times(transposed(next_grads[i])) : first_row(of(scalars.bias, i));
          if (has_values) operands(feed.record()).out_grads[i].store(upstream);
          weighted[i] = times(upstream, of(scalars.weight, i));
          query_writes[i] = Write::from(times(weighted[i], of(scalars.query_reads, i)));
          grads[i] = times(grads[i], of(scalars.key_writes, i));
        });
        add_triangle<Sweep::kReverse>(grads, weighted, matrices.triangles[V::kScores]);
        if constexpr (V::kErases) {
          correct<Sweep::kReverse>(matrices, grads);
          for_each_tile([&](int i) {
            operands(feed.record()).writes[1][i].store(grads[i]);
            grads[i] = times(grads[i], of(scalars.strength, i));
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

  // Each token's sums take the contents of the tokens that the sweep meets up to it.
  template <Sweep kSweep>
  LINATTN_DEVICE static void add_triangle(Tiles& sums, const Tiles& contents,
                                          const typename V::Triangle& triangle) {
    for_each_tile([&](int from) {
      const auto operand = Split<V::kValueTerms>::from(contents[from]);
      for_each_tile([&](int to) {
        if (kSweep == Sweep::kForward && from <= to)
          add_product(sums[to], operand, triangle[pair_index(to, from)].load(Side::kRight));
        if (kSweep == Sweep::kReverse && to <= from)
          add_product(sums[to], operand,
                      triangle[pair_index(from, to)].load_transposed(Side::kRight));
      });
    });
  }

  // Turns R into r, or D into du.
  template <Sweep kSweep>
  LINATTN_DEVICE static void correct(const typename V::Matrices& matrices, Tiles& x) {
    Tiles contents;
    for_each_tile(
        [&](int i) { contents[i] = negated(times(x[i], of(matrices.scalars.strength, i))); });
    add_triangle<kSweep>(x, contents, matrices.triangles[V::kCorrections]);
  }

  LINATTN_DEVICE void record_dots(std::byte* record, const Tiles& out,
                                  const Half (&out_grads)[kTiles]) const {
    float* to = part_at<float[V::kChunk]>(record, work_.layout.dots)[stretch_.value_tile];
    for_each_tile([&](int i) {
      ColumnValues dots{{out[i][0], out[i][1], out[i][4], out[i][5]}};
      if (V::kQuotient && !is_z()) {
        const Floats products = times(out[i], transposed(out_grads[i]));
        dots = ColumnValues::sums([&](int e) { return products[e]; });
      }
      if (lane() < 4) dots.store(to + i * kTile);
    });
  }

  template <Sweep kSweep>
  LINATTN_DEVICE Feed<V, kKeyTiles, kSweep> start_feed(bool with_queries) const {
    const std::int64_t first =
        kSweep == Sweep::kForward ? stretch_.slots.begin : stretch_.slots.end - 1;
    return {work_.layout, stretch_.record(first), static_cast<int>(stretch_.slots.size()),
            with_queries};
  }

  template <Sweep kSweep>
  LINATTN_DEVICE Cursor<V, kSweep> of_keys(const Rows& rows) const {
    return cursor<kSweep>(rows, stretch_.line.keys, stretch_.line.slots.begin);
  }
  template <Sweep kSweep>
  LINATTN_DEVICE Cursor<V, kSweep> of_queries(const Rows& rows) const {
    return cursor<kSweep>(rows, stretch_.line.queries, stretch_.line.first_query_slot);
  }

  // z's tile lies beyond the width of every tensor, so it loads and stores nothing.
  template <Sweep kSweep>
  LINATTN_DEVICE Cursor<V, kSweep> cursor(const Rows& rows, Range tokens,
                                          std::int64_t first_slot) const {
    const std::int64_t first = tokens.begin + (stretch_.slots.begin - first_slot) * V::kChunk;
    const auto tensor =
        tensor_at<V>(rows, rows.at(stretch_.line.batch, stretch_.head, first), problem_.value_dim);
    return {tensor[stretch_.value_tile], first, static_cast<int>(stretch_.slots.size()), tokens};
  }

  template <Sweep kSweep, class Finish>
  LINATTN_DEVICE static void store(Cursor<V, kSweep>& to, const Tiles& tiles, Finish finish) {
    Half rows[kTiles];
    for_each_tile([&](int i) { rows[i] = finish(i, transposed(Half::from(tiles[i]))); });
    to.store(rows);
  }

  LINATTN_DEVICE static Half unmasked(const TokenScalars& scalars, int i, const Half& rows) {
    return LiveRows(scalars.keys[lane() / 4]).keep(i, rows);
  }

  LINATTN_DEVICE typename V::ValueOperands& operands(std::byte* record) const {
    return part_at<typename V::ValueOperands>(record, work_.layout.values)[stretch_.value_tile];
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

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) visit(i);
  }

  const Stretch& stretch_;
  const Work& work_;
  const Problem& problem_;
  const bool active_;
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
