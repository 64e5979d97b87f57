// A worker's band of channels: its weights, its state and one chunk of its tokens, in scratch.
// scan/task.h has the interface.
#pragma once

#include "cpu/scan/column.h"
#include "cpu/scan/rows_ahead.h"
#include "cpu/tiles/channels.h"
#include "scan/task.h"

namespace linattn::cpu::scan::LINATTN_ISA {

template <class T>
class Band {
 public:
  using Column = LINATTN_ISA::Column<T>;
  static_assert(kWidestBand <= Channels<T>::kWidest);

  Band(const Problem& problem, const Plan& plan)
      : problem_(problem),
        plan_(plan),
        rows_(static_cast<int>(lesser<std::int64_t>(kChunk, plan.split.length))),
        fields_(count_fields() * rows_, plan.width),
        bases_(problem.has_bases() ? kBases * rows_ : 0, problem.planes),
        weights_(problem.weight_planes(), plan.width),
        running_(problem.running_planes(), plan.width),
        basis_grads_(problem.backward && problem.has_bases() ? kBases * problem.planes : 0,
                     kChunk * kLanes<T>),
        loaded_{problem} {
    int next = 0;
    for (int f = 0; f < kFields; ++f) {
      if (problem.tokens[f]) staged_[f] = {fields_[rows_ * next++], fields_.stride};
    }
    if (problem.has_bases()) {
      for (int b = 0; b < kBases; ++b) loaded_.bases[b] = {bases_[rows_ * b], bases_.stride};
    }
    loaded_.weights = weights_;
    loaded_.basis_grads = basis_grads_;
  }

  // `checkpoints` has room for a segment's.
  void move_to(int band, std::int64_t batch, T* checkpoints) {
    batch_ = batch;
    checkpoints_ = checkpoints;
    if (band == place_.index) return;
    place_ = plan_.place_of(problem_, band);
    channels_ = {place_.first, place_.count};
    if (problem_.weight_planes() == 0) return;
    channels_.load_plane(problem_.bias, 0, 0, weights_[kBiasPlane]);
    channels_.load_plane(problem_.skip, 0, 0, weights_[kSkipPlane]);
    channels_.load_planes(problem_.rate, 0, problem_.cells(),
                          {weights_[kRatePlanes], weights_.stride});
  }

  int index() const { return place_.index; }

  template <class Step>
  LINATTN_INLINE void each_column(Step step) {
    for (int c = 0; c < place_.count; c += kLanes<T>) {
      ahead_.prefetch_some();
      step(Column(loaded_, c));
    }
  }

  Tile<T> running() const { return {running_.data, running_.stride}; }

  Tile<T> checkpoint(std::int64_t chunk) const {
    return {checkpoints_ + chunk * problem_.carried_planes() * plan_.width, plan_.width};
  }

  void read(const Planes& from, std::int64_t row, int count, Tile<T> to) const {
    channels_.load_planes(from, row, count, {to.data, to.stride});
  }

  void write(Tile<T> from, int count, const Planes& to, std::int64_t row) const {
    channels_.store_planes({from.data, from.stride}, count, to, row);
  }

  bool begin_chunk(Range tokens, Needs needs) {
    tokens_ = tokens;
    loaded_.count = 0;
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      if (!problem_.mask.ignores(batch_, token)) kept_[loaded_.count++] = token;
    }
    const std::int64_t next = tokens.begin + (needs == Needs::kGradients ? -kChunk : kChunk);
    const bool has_next =
        tokens.size() > 1 && next >= 0 && next + kChunk <= problem_.sequences.length;
    ahead_.clear(ceil_div(place_.count, kLanes<T>));
    for (int f = 0; f < kFields; ++f) {
      const Tokens& field = problem_.tokens[f];
      if (!field || needs < kNeedsOf[f]) continue;
      if (has_next) ahead_.add(row_of(field, next), field.rows.row_stride, row_bytes(field));
      load_field(static_cast<Field>(f));
    }
    load_basis(kB);
    if (needs >= Needs::kOutputs) load_basis(kC);
    return loaded_.count > 0;
  }

  void end_chunk() {
    if (loaded_.count < tokens_.size()) clear(tokens_);
    for (int f = kOut; f < kFields; ++f) {
      const Tokens& to = problem_.tokens[f];
      if (!to || in_place(to)) continue;
      for (int i = 0; i < loaded_.count; ++i)
        channels_.write(to.dtype, staged_[f][i], row_of(to, kept_[i]));
    }
    if (basis_grads_.rows > 0) store_basis_share();
  }

  void clear(Range tokens) const {
    if (tokens.size() <= 0) return;
    for (int f = kOut; f < kFields; ++f) {
      const Tokens& to = problem_.tokens[f];
      for (std::int64_t token = tokens.begin; to && token < tokens.end; ++token)
        std::memset(row_of(to, token), 0, row_bytes(to));
    }
    for (int r = 0; r < basis_grads_.rows; ++r)
      std::memset(basis_share()[r] + tokens.begin, 0, tokens.size() * sizeof(T));
  }

 private:
  using enum Needs;
  static constexpr Needs kNeedsOf[kFields] = {kStates,  kStates,    kOutputs,   kGradients,
                                              kOutputs, kGradients, kGradients, kGradients};

  int count_fields() const {
    int count = 0;
    for (const Tokens& field : problem_.tokens) count += field ? 1 : 0;
    return count;
  }

  std::byte* row_of(const Tokens& tokens, std::int64_t token) const {
    return channels_.within(tokens.at(batch_, token), tokens.dtype);
  }

  Tile<T> basis_share() const { return plan_.basis_share<T>(problem_, batch_, place_.index); }

  int row_bytes(const Tokens& tokens) const { return place_.count * size_of(tokens.dtype); }

  // Whether the columns can use the chunk where it lies.
  bool in_place(const Tokens& tokens) const {
    return size_of(tokens.dtype) == sizeof(T) && loaded_.count == tokens_.size() &&
           place_.count % kLanes<T> == 0;
  }

  void load_field(Field field) {
    const Tokens& from = problem_.tokens[field];
    if (in_place(from)) {
      loaded_.fields[field] = {reinterpret_cast<T*>(row_of(from, tokens_.begin)),
                               from.rows.row_stride / std::int64_t{sizeof(T)}};
      return;
    }
    loaded_.fields[field] = staged_[field];
    for (int i = 0; field < kOut && i < loaded_.count; ++i)
      channels_.read(from.dtype, row_of(from, kept_[i]), staged_[field][i]);
  }

  void load_basis(Basis which) {
    const Tokens& from = problem_.bases[which];
    const Channels<T> planes{0, problem_.planes};
    for (int i = 0; from && i < loaded_.count; ++i)
      planes.read(from.dtype, from.at(batch_, kept_[i], place_.group), loaded_.bases[which][i]);
  }

  // Sums each token's lanes.
  void store_basis_share() {
    const Tile<T> share = basis_share();
    for (int r = 0; r < basis_grads_.rows; ++r) {
      T totals[kChunk];
      for (int first = 0; first < kChunk; first += kLanes<T>) {
        Vec<T> square[kLanes<T>];
        simd::each<kLanes<T>>([&](int i) LINATTN_LAMBDA {
          square[i] = load(basis_grads_[r] + (first + i) * kLanes<T>);
        });
        transpose<T>(square);
        simd::each<kLanes<T> - 1>([&](int i) LINATTN_LAMBDA { square[0] += square[i + 1]; });
        store(totals + first, square[0]);
      }
      for (int i = 0; i < loaded_.count; ++i) share[r][kept_[i]] = totals[i];
    }
    basis_grads_.clear();
  }

  const Problem& problem_;
  const Plan& plan_;
  const int rows_;  // the most tokens in a chunk
  Matrix<T> fields_, bases_, weights_, running_, basis_grads_;
  View<T> staged_[kFields] = {};
  Loaded<T> loaded_;
  RowsAhead ahead_;
  BandPlace place_;
  Channels<T> channels_;
  std::int64_t batch_ = 0;
  T* checkpoints_ = nullptr;
  Range tokens_;
  std::int64_t kept_[kChunk] = {};
};

}  // namespace linattn::cpu::scan::LINATTN_ISA
