// The sweeps of one task along its segment, which are the same on every back end.
//
// A backward sweep needs the state before each token. It first runs forward and keeps a checkpoint
// for each chunk, from which the recurrence then rebuilds that chunk's states.
//
// A back end provides the Band, which has been moved to the task's channels and tokens:
//   each_column(step)                 step(column) for each of its Columns; see column.h
//   running(), checkpoint(chunk)      tiles that are the task's own
//   read(planes, row, count, tile)    from a caller's tensor; write(tile, count, planes, row)
//   begin_chunk(tokens, needs)        false, and no chunk, if all of the tokens are ignored
//   end_chunk()                       after a chunk that has stored results
//   clear(tokens)                     stores zeros as these tokens' results
#pragma once

#include "scan/column.h"

namespace linattn::scan {

// What a sweep reads of the tokens. Each includes those before it.
enum class Needs : std::uint8_t { kStates, kOutputs, kGradients };

template <template <class> class RecurrenceOn, class Band>
class Task {
  using Column = typename Band::Column;
  using Recurrence = RecurrenceOn<Column>;
  using T = typename Column::Scalar;
  static constexpr int kChunk = Column::kChunk;

 public:
  LINATTN_COLUMN Task(const Problem& problem, const Plan& plan, Band& band, std::int64_t walk,
                      const Segment& segment)
      : problem_(problem), plan_(plan), band_(band), walk_(walk), segment_(segment) {}

  LINATTN_COLUMN bool is_first() const { return segment_.index == 0; }
  LINATTN_COLUMN bool is_last() const { return segment_.index + 1 == segment_.count; }

  // The state at the segment's end. The first segment starts from the true state, so it can store
  // its outputs as well. If it does not, it saves that state, which a step's last segment
  // overwrites.
  template <bool kStores = false>
  LINATTN_SWEEP void summarize() {
    if (segment_.index + 1 >= segment_.count) return;
    if (rows().is_skipped) {
      if constexpr (kStores) band_.clear(segment_.tokens);
      return;
    }
    is_first() ? start_state(rows().read) : fill_state();
    if constexpr (kStores) {
      advance_and_store();
    } else {
      if (is_first() && problem_.is_in_place())
        copy(band_.running(), saved_start(), summary_planes());
      advance<false>(accepted_tokens(), false);
    }
    copy(band_.running(), summary(Sweep::kForward, 0), summary_planes());
  }

  LINATTN_SWEEP void forward() {
    if (segment_.count == 0) return;
    if (rows().is_skipped) return band_.clear(segment_.tokens);
    if (is_first() && !is_last() && problem_.is_in_place()) {
      copy(saved_start(), band_.running(), summary_planes());
    } else {
      start_state(rows().read);
    }
    advance_and_store();
  }

  // forward() for a whole sequence that runs all its tokens, and has no snapshot.
  LINATTN_SWEEP void step(const PoolRows& own) {
    if (own.is_skipped) return band_.clear(segment_.tokens);
    start_state(own.read);
    advance<true>(segment_.tokens, false);
    store_state(own.written);
  }

  // The gradient at the segment's start. Here it is the last one that can store its results.
  template <bool kStores = false>
  LINATTN_SWEEP void summarize_gradient() {
    if (is_first()) return;
    if constexpr (kStores || Recurrence::kGradientNeedsStates) take_checkpoints();
    is_last() ? start_gradient() : fill_gradient();
    retreat<kStores>();
    copy(band_.running(), summary(Sweep::kReverse, 0), gradient_planes());
  }

  LINATTN_SWEEP void backward() {
    if (segment_.count == 0) return fill_weight_grads();
    take_checkpoints();
    start_gradient();
    retreat<true>();
    if (!is_first() || !problem_.grad.initial) return;
    if constexpr (Recurrence::kGradientNeedsStates) {
      band_.read(problem_.initial, segment_.sequence, problem_.planes, spare());
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        Recurrence::export_gradient(column, band_.running());
      });
    }
    band_.write(band_.running(), problem_.planes, problem_.grad.initial, segment_.sequence);
  }

  LINATTN_COLUMN void clear_margins() {
    const Margins margins(problem_.sequences, plan_.split, walk_);
    band_.clear(margins.before);
    band_.clear(margins.after);
  }

 private:
  // A cut between calls at a multiple of this many tokens keeps the bits of an invariant call.
  static constexpr int kInvariantCut = 64;
  static_assert(kInvariantCut % kChunk == 0);

  LINATTN_COLUMN Range sequence() const {
    return sequence_tokens(problem_.sequences, segment_.sequence);
  }

  // Found anew each time, since a GPU has no registers to keep them.
  LINATTN_COLUMN PoolRows rows() const {
    return problem_.pool.rows_of(segment_.sequence, sequence().size());
  }

  // The segment's tokens among the sequence's first `count`.
  LINATTN_COLUMN Range tokens_within(std::int64_t count) const {
    const Range own = segment_.tokens;
    return {own.begin, clamped(sequence().begin + count, own.begin, own.end)};
  }

  LINATTN_COLUMN Range accepted_tokens() const { return tokens_within(rows().tokens); }

  // A snapshot between two segments belongs to the earlier one.
  LINATTN_COLUMN bool has_snapshot() const {
    const PoolRows own = rows();
    const std::int64_t cut = sequence().begin + own.snapshot_at;
    return own.snapshot != kNoRow && (is_first() || cut > segment_.tokens.begin) &&
           cut <= segment_.tokens.end;
  }

  // A carried state, and then the time that has elapsed.
  LINATTN_COLUMN int summary_planes() const { return problem_.carried_planes() + 1; }

  LINATTN_COLUMN int gradient_planes() const {
    return problem_.cells() * Recurrence::kGradientCellPlanes;
  }

  LINATTN_COLUMN Tile<T> spare() const { return band_.running().from(Recurrence::kSpare); }

  // Of the segment that is `offset` after this one.
  LINATTN_COLUMN Tile<T> summary(Sweep sweep, int offset) const {
    return plan_.summary<T>(problem_, sweep, segment_.first_partial + segment_.index + offset,
                            band_.index());
  }

  // For the first segment: the place of the last one's summary, which no segment needs.
  LINATTN_COLUMN Tile<T> saved_start() const {
    return summary(Sweep::kForward, segment_.count - 1);
  }

  LINATTN_COLUMN Tile<T> weight_grads() const {
    return plan_.tile<T>(problem_.grad.weight_shares, walk_, problem_.weight_planes(),
                         band_.index());
  }

  template <class Value>
  LINATTN_COLUMN void fill(Tile<T> tile, int planes, Value value) {
    band_.each_column([&](const Column& column) LINATTN_LAMBDA {
      for (int p = 0; p < planes; ++p) column.set(tile, p, Recurrence::all(value(p)));
    });
  }

  LINATTN_COLUMN void fill_state() {
    fill(band_.running(), summary_planes(),
         [](int p) LINATTN_LAMBDA { return Recurrence::empty_state(p); });
  }

  LINATTN_COLUMN void fill_gradient() {
    fill(band_.running(), gradient_planes(),
         [](int p) LINATTN_LAMBDA { return Recurrence::empty_gradient(p); });
  }

  LINATTN_COLUMN void fill_weight_grads() {
    fill(weight_grads(), problem_.weight_planes(), [](int) LINATTN_LAMBDA { return T{0}; });
  }

  LINATTN_COLUMN void copy(Tile<T> from, Tile<T> to, int planes) {
    band_.each_column([&](const Column& column) LINATTN_LAMBDA {
      for (int p = 0; p < planes; ++p) column.set(to, p, column.get(from, p));
    });
  }

  LINATTN_SWEEP void start_state(std::int64_t row) {
    if (!is_first()) return copy(summary(Sweep::kForward, -1), band_.running(), summary_planes());
    if (!problem_.initial || row == kNoRow) return fill_state();
    band_.read(problem_.initial, row, problem_.planes, band_.running());
    fill(band_.running().from(problem_.planes), summary_planes() - problem_.planes,
         [](int) LINATTN_LAMBDA { return T{0}; });
  }

  // Leaves the running state as it is.
  LINATTN_SWEEP void store_state(std::int64_t row) {
    if (!problem_.final || row == kNoRow) return;
    Tile<T> state = band_.running();
    if constexpr (Recurrence::kConvertsStates) {
      state = spare();
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        Recurrence::export_state(column, band_.running(), state, problem_.final.dtype);
      });
    }
    band_.write(state, problem_.planes, problem_.final, row);
  }

  LINATTN_SWEEP void start_gradient() {
    if (!is_last()) return copy(summary(Sweep::kReverse, 1), band_.running(), gradient_planes());
    fill_gradient();
    if (!problem_.grad.final) return;
    band_.read(problem_.grad.final, segment_.sequence, problem_.planes, band_.running());
    if constexpr (Recurrence::kGradientNeedsStates) {
      band_.read(problem_.final, segment_.sequence, problem_.planes, spare());
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        Recurrence::import_gradient(column, band_.running());
      });
    }
  }

  LINATTN_COLUMN std::int64_t chunk_count() const {
    return ceil_div<std::int64_t>(segment_.tokens.size(), kChunk);
  }

  LINATTN_COLUMN void take_checkpoints() {
    start_state(segment_.sequence);
    advance<false>(segment_.tokens, true);
  }

  // Stores the outputs, the snapshot if it lies in this segment, and in the last one the final
  // state.
  LINATTN_SWEEP void advance_and_store() {
    Range tokens{segment_.tokens.begin, segment_.tokens.begin};
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int stops = has_snapshot() ? 2 : 1; stops > 0; --stops) {
      tokens = {tokens.end, tokens_within(stops == 2 ? rows().snapshot_at : rows().tokens).end};
      advance<true>(tokens, false);
      if (stops == 2 || is_last()) store_state(stops == 2 ? rows().snapshot : rows().written);
    }
  }

  template <bool kStores>
  LINATTN_SWEEP void advance(Range range, bool takes_checkpoints) {
    const auto chunks = ceil_div<std::int64_t>(range.size(), kChunk);
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      if (takes_checkpoints) {
        copy(band_.running(), band_.checkpoint(chunk), problem_.carried_planes());
        if (chunk + 1 == chunks) break;
      }
      const Range tokens = range.slice(chunk, kChunk);
      advance_chunk<kStores>(tokens);
      // An invariant call rounds its state wherever a cut between calls would.
      if constexpr (kStores && Recurrence::kConvertsStates && kChunk > 1) {
        if (!problem_.is_invariant || (tokens.end - segment_.tokens.begin) % kInvariantCut != 0)
          continue;
        band_.each_column([&](const Column& column)
                              LINATTN_LAMBDA { Recurrence::settle(column, band_.running()); });
      }
    }
  }

  template <bool kStores>
  LINATTN_COLUMN void advance_chunk(Range tokens) {
    if (!band_.begin_chunk(tokens, kStores ? Needs::kOutputs : Needs::kStates)) {
      if constexpr (kStores) band_.clear(tokens);
      return;
    }
    band_.each_column([&](const Column& column) LINATTN_LAMBDA {
      const auto elapsed = Recurrence::template forward<kStores>(column, band_.running());
      if constexpr (!kStores)
        Recurrence::add(column, band_.running(), problem_.carried_planes(), elapsed);
    });
    if constexpr (kStores) band_.end_chunk();
  }

  template <bool kStores>
  LINATTN_SWEEP void retreat() {
    if constexpr (kStores) fill_weight_grads();
    for (std::int64_t chunk = chunk_count() - 1; chunk >= 0; --chunk) {
      const Range tokens = segment_.tokens.slice(chunk, kChunk);
      if (!band_.begin_chunk(tokens, Needs::kGradients)) {
        if constexpr (kStores) band_.clear(tokens);
        continue;
      }
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        Recurrence::template backward<kStores>(column, band_.checkpoint(chunk), band_.running(),
                                               weight_grads());
      });
      if constexpr (kStores) band_.end_chunk();
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  Band& band_;
  std::int64_t walk_;
  const Segment& segment_;  // empty if this walk has none
};

}  // namespace linattn::scan
