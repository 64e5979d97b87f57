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
  // its outputs as well.
  template <bool kStores = false>
  LINATTN_SWEEP void summarize() {
    if (segment_.index + 1 >= segment_.count) return;
    is_first() ? start_state() : fill_state();
    advance<kStores>(false);
    copy(band_.running(), summary(Sweep::kForward, 0), summary_planes());
  }

  LINATTN_SWEEP void forward() {
    if (segment_.count == 0) return;
    if (row() == Pool::kSkipped) return band_.clear(segment_.tokens);
    start_state();
    advance<true>(false);
    if (!is_last() || !problem_.final) return;
    if constexpr (Recurrence::kConvertsStates) {
      band_.each_column([&](const Column& column)
                            LINATTN_LAMBDA { Recurrence::export_state(column, band_.running()); });
    }
    band_.write(band_.running(), problem_.planes, problem_.final, row());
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
      band_.read(problem_.initial, row(), problem_.planes, spare());
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        Recurrence::export_gradient(column, band_.running());
      });
    }
    band_.write(band_.running(), problem_.planes, problem_.grad.initial, row());
  }

  LINATTN_COLUMN void clear_margins() {
    const Margins margins(problem_.sequences, plan_.split, walk_);
    band_.clear(margins.before);
    band_.clear(margins.after);
  }

 private:
  LINATTN_COLUMN std::int64_t row() const { return problem_.pool.row_of(segment_.sequence); }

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

  LINATTN_SWEEP void start_state() {
    if (!is_first()) return copy(summary(Sweep::kForward, -1), band_.running(), summary_planes());
    if (!problem_.initial) return fill_state();
    band_.read(problem_.initial, row(), problem_.planes, band_.running());
    fill(band_.running().from(problem_.planes), summary_planes() - problem_.planes,
         [](int) LINATTN_LAMBDA { return T{0}; });
  }

  LINATTN_SWEEP void start_gradient() {
    if (!is_last()) return copy(summary(Sweep::kReverse, 1), band_.running(), gradient_planes());
    fill_gradient();
    if (!problem_.grad.final) return;
    band_.read(problem_.grad.final, row(), problem_.planes, band_.running());
    if constexpr (Recurrence::kGradientNeedsStates) {
      band_.read(problem_.final, row(), problem_.planes, spare());
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        Recurrence::import_gradient(column, band_.running());
      });
    }
  }

  LINATTN_COLUMN std::int64_t chunk_count() const {
    return ceil_div<std::int64_t>(segment_.tokens.size(), kChunk);
  }

  LINATTN_COLUMN void take_checkpoints() {
    start_state();
    advance<false>(true);
  }

  template <bool kStores>
  LINATTN_SWEEP void advance(bool takes_checkpoints) {
    const std::int64_t chunks = chunk_count();
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      if (takes_checkpoints) {
        copy(band_.running(), band_.checkpoint(chunk), problem_.carried_planes());
        if (chunk + 1 == chunks) break;
      }
      const Range tokens = segment_.tokens.slice(chunk, kChunk);
      if (!band_.begin_chunk(tokens, kStores ? Needs::kOutputs : Needs::kStates)) {
        if constexpr (kStores) band_.clear(tokens);
        continue;
      }
      band_.each_column([&](const Column& column) LINATTN_LAMBDA {
        const auto elapsed = Recurrence::template forward<kStores>(column, band_.running());
        if constexpr (!kStores)
          Recurrence::add(column, band_.running(), problem_.carried_planes(), elapsed);
      });
      if constexpr (kStores) band_.end_chunk();
    }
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
