// The normaliser's state z, or in reverse dz, which the preparing warps keep in shared memory.
//
// It is one more column of the state, whose values are all 1. It meets the same rounded operands as
// S does, so that the weights of the values sum to 1 whatever their mean.
#pragma once

#include "cuda/attention/gated/computed/preparation/slot.cuh"
#include "cuda/attention/gated/computed/token_weights.cuh"
#include "cuda/attention/gated/sweep/callers_states.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class Normalizer {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  static constexpr int kThreads = kSweepingWarps * kWarp;

 public:
  static constexpr bool kIsPossible =
      V::kKind == Kind::kQuotient || (V::kKind == Kind::kAdditive && kForward);

  LINATTN_DEVICE Normalizer(const SweepWork& work, const Task& task, const Piece& piece, float* z)
      : work_(work), problem_(work.problem), task_(task), piece_(piece), z_(z) {}

  // All preparing warps call these two. A thread takes the same channels in both.
  LINATTN_DEVICE void open() const {
    if (piece_.resumes) return;
    const bool opens = piece_.opens(kSweep);
    const std::byte* from = opens              ? callers().source(kZ).data
                            : work_.summarises ? nullptr
                                               : summary();
    const DType dtype = opens ? callers().dtype() : DType::kFloat32;
#pragma unroll 1
    for (int k = thread_index() % kThreads; k < channels(); k += kThreads)
      z_[k] = from != nullptr && k < problem_.key_dim ? load_element<float>(dtype, from, k) : 0;
  }

  LINATTN_DEVICE void close() const {
    if (task_.first_tile != 0) return;
    std::byte* to = work_.summarises ? summary() : callers().target(kZ).data;
    const DType dtype = work_.summarises ? DType::kFloat32 : callers().dtype();
#pragma unroll 1
    for (int k = thread_index() % kThreads; to != nullptr && k < problem_.key_dim; k += kThreads)
      store_element(dtype, to, k, z_[k]);
  }

  // One warp calls the rest, for a chunk that is otherwise complete. This part does not touch z. It
  // returns what each token writes, as every row of a tile.
  LINATTN_DEVICE Split<3> prepare(Slot<V>& slot, Range tokens) const {
    Matrices<V>& m = slot.matrices;
    if constexpr (kForward) {
      return Split<3>::from(times(m.value_scales.columns(0)));
    } else {
      const int token = lane() % kTile;
      const QuotientWeights own = task_.has_queries && token < tokens.size()
                                      ? QuotientWeights::of(work_.problem, work_.dots, piece_.batch,
                                                            task_.head, tokens.begin + token)
                                      : QuotientWeights{};
      if (lane() < kTile) m.weights[token] = own.weight;
      const float written = own.weight * own.bias * m.query_reads[token];
      return Split<3>::from(
          Floats::of([&](int e) { return __shfl_sync(~0U, written, column_of(e)); }));
    }
  }

  // Takes z through the chunk. Going forward, it returns this lane's shares of Q z.
  LINATTN_DEVICE RowValues sweep(Slot<V>& slot, Range tokens, const Split<3>& writes) const {
    if constexpr (V::kKind == Kind::kQuotient) checkpoint(tokens);
    RowValues reads = {};
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < key_tiles(problem_.key_dim); first += kAtOnce) {
      ColumnValues z[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) z[n] = through_tile(slot, first + n, writes, reads);
      __syncwarp();
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) store_channels(z_ + (first + n) * kTile, z[n]);
    }
    return reads;
  }

  // Going forward, finds each token's phi(q) . z and its weight.
  LINATTN_DEVICE void weigh(Slot<V>& slot, Range tokens, const RowValues& reads) const {
    Matrices<V>& m = slot.matrices;
    const Floats scores =
        times(value_of(m.triangles[kScores][0].load(Side::kLeft)), m.value_scales.columns(0));
    RowValues shares = reads * m.query_reads.rows(0);
    shares.add_shares(scores);
    const RowValues dots = shares.totals();
    const int row = row_of(2 * (lane() % 2));
    const float dot = lane() % 2 == 0 ? dots.x[0] : dots.x[1];
    const float weight = output_weight<float>(problem_, dot);
    const bool has_row = lane() % 4 < 2;
    if (V::kKind == Kind::kAdditive && has_row) m.weights[row] = weight;
    const Rows& wanted = V::kKind == Kind::kAdditive ? problem_.denominators : work_.dots;
    if (!wanted || !task_.has_queries || task_.first_tile != 0) return;
    if (!has_row || row >= tokens.size()) return;
    if (V::kKind == Kind::kAdditive) {
      save_denominator(problem_, piece_.batch, task_.head, tokens.begin + row, dot);
    } else {
      own_row<float>(work_.dots, piece_.batch, task_.head,
                     tokens.begin + row)[value_tiles(problem_.value_dim)] = dot;
    }
  }

 private:
  LINATTN_DEVICE int channels() const { return key_tiles(problem_.key_dim) * kTile; }
  LINATTN_DEVICE CallersStates<V, kSweep> callers() const { return {work_, piece_, task_.head}; }
  LINATTN_DEVICE std::byte* summary() const {
    return own_row(work_.summaries.z, 0, task_.head, task_.summary);
  }

  // Returns z after the chunk, for channel tile c.
  LINATTN_DEVICE ColumnValues through_tile(Slot<V>& slot, int c, const Split<3>& writes,
                                           RowValues& reads) const {
    ColumnValues z = load_channels(z_ + c * kTile);
    if constexpr (kForward) {
      const Floats queries = value_of(slot.template tile<Feature::kQueries>(c).load(Side::kLeft));
      reads.add_shares(times(queries, z));
    }
    constexpr Feature kWriters = kForward ? Feature::kWriters : Feature::kQueries;
    Floats sum = {};
    add_product(sum, writes, slot.template tile<kWriters>(c).load_transposed(Side::kRight));
    const ColumnValues decays = load_channels(slot.decays + c * kTile);
#pragma unroll
    for (int n = 0; n < 4; ++n) z.x[n] = z.x[n] * decays.x[n] + sum[element_at(0, n)];
    return z;
  }

  // Saves z for the gradients' kernel, if the chunk is the first of its span that the sweep meets.
  LINATTN_DEVICE void checkpoint(Range tokens) const {
    const Rows& saved = kForward ? work_.forward.z : work_.reverse.z;
    if (!saved || task_.first_tile != 0) return;
    const Span span = piece_.span_of<V::kSpan>(tokens.begin);
    if (kForward ? tokens.begin != span.tokens.begin : tokens.end != span.tokens.end) return;
    const std::int64_t row = span.checkpoint(problem_, V::kSpan, kSweep);
    if (row < 0) return;
    float* to = own_row<float>(saved, piece_.batch, task_.head, row);
#pragma unroll 1
    for (int k = lane(); k < channels(); k += kWarp) to[k] = z_[k];
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Task& task_;
  const Piece& piece_;
  float* z_;
};

}  // namespace linattn::cuda::attention::gated
