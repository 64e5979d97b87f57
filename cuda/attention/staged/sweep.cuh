// The second stage: a warp takes 16 columns of the state through a sequence's chunks in a slab.
// format.h has the equations. Here all is transposed: rows are values, and columns are tokens.
#pragma once

#include <array>

#include "cuda/attention/staged/feed.cuh"
#include "cuda/attention/staged/state.cuh"

namespace linattn::cuda::attention::staged {

template <class V, int kKeyTiles>
class ColumnSweep {
  using Tiles = typename V::Tiles;
  using Half = typename V::Half;
  using TokenScalars = typename V::TokenScalars;
  using Write = Split<V::kWriteTerms>;
  static constexpr int kTiles = V::kTiles;

 public:
  // A warp that is not `active` only helps to copy.
  LINATTN_DEVICE ColumnSweep(const Work& work, const Timeline& line, int head, int value_tile,
                             bool active)
      : work_(work),
        problem_(work.problem),
        line_(line),
        head_(head),
        value_tile_(value_tile),
        active_(active),
        slots_{greater(line.slots.begin, work.slots.begin), lesser(line.slots.end, work.slots.end)},
        state_(work, head, value_tile) {}

  LINATTN_DEVICE void run(Sweep sweep) {
    const bool forward = sweep == Sweep::kForward;
    const bool has_start = line_.slots.begin == slots_.begin;
    const bool has_end = line_.slots.end == slots_.end;
    const bool opens = forward ? has_start : has_end;
    const bool closes = forward ? has_end : has_start;
    const Carry& carry = forward ? work_.forward : work_.reverse;
    const std::int64_t carry_row = line_.batch - work_.rows.begin;
    // Of the output heads that share a state, the first takes its gradient.
    if (active_ && (forward || !opens || head_ % problem_.value.sharing == 0)) {
      const StateRows& callers = forward ? problem_.initial : problem_.grad.final;
      state_.load(opens ? callers : carry.from, opens ? line_.sequence : carry_row);
    }
    if (forward) {
      if constexpr (V::kQuotient) sweep_forward<true>();
      if constexpr (!V::kQuotient) problem_.backward ? sweep_forward<false>() : sweep_forward<true>();
    } else {
      sweep_reverse();
    }
    if (!active_) return;
    const StateRows& callers = forward ? problem_.final : problem_.grad.initial;
    state_.store(closes ? callers : carry.to, closes ? line_.sequence : carry_row);
    if (!V::kErases && !V::kQuotient && closes && problem_.centre) {
      std::byte* record = work_.record(line_.batch, head_, slots_.begin);
      is_z() ? state_.record_z(record, sweep) : state_.store_mean_value(record, line_.sequence);
    }
  }

 private:
  // One that kReads finds the output, or with z or in a backward pass the record's dots.
  template <bool kReads>
  LINATTN_DEVICE void sweep_forward() {
    const bool records = (V::kQuotient || !kReads) && work_.has_queries;
    const bool reads = kReads && (!V::kQuotient || work_.has_queries);
    auto feed = start_feed<Sweep::kForward>(reads);
    const auto values = tensor(problem_.value);
    const auto outs = tensor(V::kQuotient ? problem_.grad.out : problem_.out);
    Half next_values[kTiles];
    load(values, keys(slots_.begin), next_values);
    for (std::int64_t slot = slots_.begin; feed.has_record(); feed.next_record(), ++slot) {
      if (active_ && records) state_.record(feed.record(), Sweep::kForward);
      Half out_grads[kTiles];
      if (V::kQuotient) load(outs, queries(slot), out_grads);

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
          written[i] = is_z() ? first_row(ColumnValues{{1, 1, 1, 1}})
                              : times(transposed(unmasked(scalars, i, next_values[i])));
        });
        load(values, keys(slot + 1), next_values);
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
            store(outs, queries(slot), out, [](int, const Half& tile) { return tile; });
          }
        }
      }

      // Update the state.
      const auto& writers = feed.writers();
      if (active_) state_.write(writes, writers.tiles, writers.decays);
    }
  }

  LINATTN_DEVICE void sweep_reverse() {
    auto feed = start_feed<Sweep::kReverse>(true);
    const auto out_grads = tensor(problem_.grad.out);
    const auto value_grads = tensor(problem_.grad.value);
    Half next_grads[kTiles];
    load(out_grads, queries(slots_.end - 1), next_grads);
    for (std::int64_t slot = slots_.end - 1; feed.has_record(); feed.next_record(), --slot) {
      if (active_) state_.record(feed.record(), Sweep::kReverse);

      // Read the state's gradient.
      Tiles grads = {};
      const auto& writers = feed.writers();
      if (active_) state_.template read<V::kMatrixTerms>(writers.tiles, grads);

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
        load(out_grads, queries(slot - 1), next_grads);
        add_triangle<Sweep::kReverse>(grads, weighted, matrices.triangles[V::kScores]);
        if constexpr (V::kErases) {
          correct<Sweep::kReverse>(matrices, grads);
          for_each_tile([&](int i) {
            operands(feed.record()).writes[1][i].store(grads[i]);
            grads[i] = times(grads[i], of(scalars.strength, i));
            erasures[i] = Write::from(negated(times(grads[i], of(scalars.key_reads, i))));
          });
        }
        store(value_grads, keys(slot), grads,
              [&](int i, const Half& tile) { return unmasked(scalars, i, tile); });
      }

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
      const auto operand = Split<V::kMatrixTerms>::from(contents[from]);
      for_each_tile([&](int to) {
        if (kSweep == Sweep::kForward && from <= to)
          add_product(sums[to], operand, triangle[pair_index(to, from)].load(Side::kRight));
        if (kSweep == Sweep::kReverse && to <= from)
          add_product(sums[to], operand, triangle[pair_index(from, to)].load_transposed(Side::kRight));
      });
    });
  }

  // Turns R into r, or D into du.
  template <Sweep kSweep>
  LINATTN_DEVICE static void correct(const typename V::Matrices& matrices, Tiles& x) {
    Tiles contents;
    for_each_tile([&](int i) { contents[i] = negated(times(x[i], of(matrices.scalars.strength, i))); });
    add_triangle<kSweep>(x, contents, matrices.triangles[V::kCorrections]);
  }

  LINATTN_DEVICE void record_dots(std::byte* record, const Tiles& out,
                                  const Half (&out_grads)[kTiles]) const {
    float* to = part_at<float[V::kChunk]>(record, work_.layout.dots)[value_tile_];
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
    const std::int64_t first = kSweep == Sweep::kForward ? slots_.begin : slots_.end - 1;
    return {work_.layout, work_.record(line_.batch, head_, first), static_cast<int>(slots_.size()),
            with_queries};
  }

  // z's tile lies beyond the width of every tensor, so it loads and stores nothing.
  LINATTN_DEVICE typename V::Tensor tensor(const Rows& rows) const {
    return {rows, line_.batch, head_, problem_.value_dim};
  }

  LINATTN_DEVICE void load(const typename V::Tensor& from, const Tokens& tokens,
                           Half (&to)[kTiles]) const {
    from.load(tokens.first, tokens.rows(), value_tile_, to);
  }

  template <class Finish>
  LINATTN_DEVICE void store(const typename V::Tensor& to, const Tokens& tokens, const Tiles& tiles,
                            Finish finish) const {
    Half rows[kTiles];
    for_each_tile([&](int i) { rows[i] = finish(i, transposed(Half::from(tiles[i]))); });
    to.store(tokens.first, tokens.rows(), value_tile_, rows);
  }

  LINATTN_DEVICE static Half unmasked(const TokenScalars& scalars, int i, const Half& rows) {
    return LiveRows(scalars.keys[lane() / 4]).keep(i, rows);
  }

  LINATTN_DEVICE Tokens keys(std::int64_t slot) const {
    return Tokens::nth(line_.keys, slot - line_.slots.begin, V::kChunk);
  }
  LINATTN_DEVICE Tokens queries(std::int64_t slot) const {
    return Tokens::nth(line_.queries, slot - line_.first_query_slot, V::kChunk);
  }

  LINATTN_DEVICE typename V::ValueOperands& operands(std::byte* record) const {
    return part_at<typename V::ValueOperands>(record, work_.layout.values)[value_tile_];
  }

  LINATTN_DEVICE bool is_z() const { return !V::kErases && state_.is_z(); }

  LINATTN_DEVICE static Floats first_row(const ColumnValues& row) {
    return Floats::of([&](int e) { return row_of(e) == 0 ? row[e] : 0; });
  }

  LINATTN_DEVICE static ColumnValues of(const float* scalars, int tile) {
    return ColumnValues::load(scalars + tile * kTile);
  }

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) visit(i);
  }

  const Work& work_;
  const Problem& problem_;
  const Timeline& line_;
  const int head_;
  const int value_tile_;
  const bool active_;
  const Range slots_;  // that are in the slab
  StateColumns<V, kKeyTiles> state_;
};

// The blocks of a head are neighbours, so that they share its records in the L2 cache.
template <class V, int kKeyTiles>
__global__ void __launch_bounds__(kBlockThreads, 1)
    sweep_kernel(const __grid_constant__ Work work, const Sweeps sweeps) {
  unsigned index = blockIdx.x;
  const auto take = [&](unsigned count) {
    const auto digit = static_cast<int>(index % count);
    index /= count;
    return digit;
  };
  const int value_tile = sweeps.first_tile + take(sweeps.blocks_per_head()) * kBlockWarps + warp();
  const Sweep sweep = take(sweeps.directions()) == 0 ? sweeps.first : sweeps.last;
  const int head = take(work.problem.heads);
  const Timeline line = Timeline::of(work.problem, V::kChunk, work.rows.begin + index);
  // An empty sequence passes its state on in the slab of its first slot.
  if (line.slots.begin >= work.slots.end ||
      greater(line.slots.end, line.slots.begin + 1) <= work.slots.begin)
    return;
  ColumnSweep<V, kKeyTiles>(work, line, head, value_tile, value_tile < sweeps.end_tile).run(sweep);
}

template <class V, int kKeyTiles>
void launch_width(const Work& work, const Sweeps& sweeps, cudaStream_t stream) {
  const std::int64_t sequences = work.problem.offsets ? work.problem.sequences : work.rows.size();
  const Grid grid{sequences * work.problem.heads * sweeps.directions() * sweeps.blocks_per_head(),
                  kBlockThreads, Pieces<V, kKeyTiles>::Slots::kBytes};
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
