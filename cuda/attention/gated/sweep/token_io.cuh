// A sweeping warp's 16 channels of the tensors that have V in a row, as it moves through a piece.
// They go straight between global memory and registers.
#pragma once

#include "cuda/attention/gated/sweep/strip.cuh"
#include "cuda/attention/gated/sweep/task.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class TokenIo {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  // RWKV-7 and Mamba-2 always mask their queries, without a branch. The other rules seldom do, and
  // branch, except in wide heads with raw operands, where that would spill registers.
  static constexpr bool kMayZeroOutputs =
      V::kKind == Kind::kDplr || V::kTakesStateSpace || (V::kRaw && V::kKeyTiles > 8);
  static constexpr bool kSeldomZeroesOutputs = !kMayZeroOutputs && V::kKind != Kind::kQuotient;
  static constexpr bool kStoresDots = kForward && V::kKind == Kind::kQuotient;
  // The chunks by which loads run ahead. One short chunk is over before a load has arrived.
  static constexpr int kAhead = V::kTiles == 1 && V::kKeyTiles <= 8 ? 2 : 1;
  // DRAM takes longer than that, so the L2 cache is asked this many chunks earlier still. The other
  // sweeps gain nothing by it, or have no register for it.
  static constexpr int kFurther = !V::kErases || (V::kRaw && V::kKeyTiles == 8) ? 2 : 0;
  using Tokens = Strip<V::kTiles>;
  using Cursor = ChunkCursor<V, kSweep>;
  using Half = typename V::Half;
  using Tensor = RowTiles<V::kDType, V::kTiles>;

 public:
  // The piece has tokens.
  LINATTN_DEVICE TokenIo(const SweepWork& work, const Task& task, const Piece& piece)
      : work_(work),
        problem_(work.problem),
        task_(task),
        batch_(piece.batch),
        first_token_(piece.tokens.begin),
        chunk_(Cursor::first_of(piece)),
        given_(tensor_of(kForward ? problem_.value : problem_.grad.out)),
        results_(tensor_of(kStoresDots && task.has_queries ? problem_.grad.out : work.results)) {
    given_.load(chunk_.rows(), next_);
    if (kAhead == 2) load_ahead(chunk_.next());
    if (kStoresDots) results_.load(chunk_.rows(), out_grads_);
    if (V::kTakesStateSpace) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int value = tile() * kTile + channel_at(row_of(2 * half));
        skip_.x[half] =
            problem_.state_space.skip_of<float>(task.head, lesser(value, problem_.value_dim - 1));
      }
    }
  }

  LINATTN_DEVICE const Cursor& chunk() const { return chunk_; }
  LINATTN_DEVICE void next_chunk() {
    chunk_ = chunk_.next();
    results_.advance(Cursor::kStep);
  }

  // Comes first in a chunk, where its branch does not divide the products.
  LINATTN_DEVICE void open_chunk(const Matrices<V>& matrices) {
    if (!kForward && kSeldomZeroesOutputs) keep_if_masked(matrices, next_);
  }

  // This chunk's V, or in reverse d(out).
  LINATTN_DEVICE Tokens take(const Matrices<V>& matrices) {
    if (kForward || kMayZeroOutputs) keep(kForward ? matrices.live_keys : outputs(matrices), next_);
    return Tokens::of([&](int i) { return times(transposed(next_[i])); });
  }

  // Starts to load the next chunk's. Call it just before the state's update: loads share a warp's
  // six counters, so any earlier, the reads of the matrices would wait for these too.
  LINATTN_DEVICE void prefetch() {
    if (kAhead == 2) next_[0] = later_[0];
    load_ahead(chunk_.next(kAhead));
    if (kFurther > 0)
      given_.prefetch(kFurther * Cursor::kStep, chunk_.next(kAhead + kFurther).rows());
    if (kStoresDots) {
      Tensor next = results_;
      next.advance(Cursor::kStep);
      next.load(chunk_.next().rows(), out_grads_);
    }
  }

  // Stores the output, or in reverse dv, if the launch has it.
  LINATTN_DEVICE void store(const Matrices<V>& matrices, const Tokens& tokens) const {
    Half rows[V::kTiles];
    V::for_each_tile([&](int i) { rows[i] = transposed(Half::from(tokens[i])); });
    if (!kForward || kMayZeroOutputs) keep(kForward ? outputs(matrices) : matrices.live_keys, rows);
    if (kForward && kSeldomZeroesOutputs) keep_if_masked(matrices, rows);
    results_.store(chunk_.rows(), rows);
  }

  // Mamba-2's D, or 0.
  LINATTN_DEVICE RowValues skip() const { return skip_; }

  // Mamba-2's y silu(z).
  LINATTN_DEVICE Tokens gated(const Tokens& y) const {
    const Tokens z = load(problem_.state_space.gate);
    return Tokens::of([&](int i) {
      return Floats::of([&](int e) { return y[i][e] * z[i][e] * fast_sigmoid(z[i][e]); });
    });
  }

  // Leaves each token's d(out) . numerator, over this warp's values, in Work::dots.
  LINATTN_DEVICE void store_dots(const Tokens& numerators) const {
    V::for_each_tile([&](int i) {
      const Floats products = times(numerators[i], transposed(out_grads_[i]));
      const auto dots = ColumnValues::sums([&](int e) { return products[e]; });
      const int n = lane() / 4;  // the first four rows of lanes store a column each
      const int token = i * kTile + column_of(element_at(0, n));
      const float dot = n < 2 ? (n == 0 ? dots.x[0] : dots.x[1]) : n == 2 ? dots.x[2] : dots.x[3];
      if (task_.has_queries && n < 4 && token < chunk_.tokens())
        own_row<float>(work_.dots, batch_, task_.head, first_token() + token)[tile()] = dot;
    });
  }

 private:
  LINATTN_DEVICE int tile() const { return task_.first_tile + reread::warp(); }
  LINATTN_DEVICE std::int64_t first_token() const { return first_token_ + chunk_.offset; }

  LINATTN_DEVICE void load_ahead(const Cursor& chunk) {
    given_.advance(Cursor::kStep);
    given_.load(chunk.rows(), kAhead == 2 ? later_ : next_);
  }

  // A bit for each token that has an output; see Problem::has_zero_output().
  LINATTN_DEVICE std::uint32_t outputs(const Matrices<V>& matrices) const {
    return V::kKind == Kind::kDplr || problem_.ignores_queries ? matrices.live_keys : ~0U;
  }

  // At this chunk. An absent tensor has no columns, and neither do the values of a transition.
  LINATTN_DEVICE Tensor tensor_of(const Rows& rows) const {
    const int width = rows && !task_.of_transition ? problem_.value_dim : 0;
    return Tensor(rows, rows.at(batch_, task_.head, first_token()), width,
                  V::kRaw || width % 8 == 0, reread::lane())[tile()];
  }

  LINATTN_DEVICE Tokens load(const Rows& from) const {
    Half rows[V::kTiles];
    tensor_of(from).load(chunk_.rows(), rows);
    return Tokens::of([&](int i) { return times(transposed(rows[i])); });
  }

  // Zeroes the tokens whose bit is not set.
  LINATTN_DEVICE static void keep(std::uint32_t tokens, Half (&rows)[V::kTiles]) {
    const std::uint32_t live = tokens >> lane() / 4;
#pragma unroll
    for (int n = 0; n < 4 * V::kTiles; ++n) {
      if ((live >> (n / 4 * kTile + n % 2 * 8) & 1) == 0) rows[n / 4].pairs[n % 4] = 0;
    }
  }

  LINATTN_DEVICE void keep_if_masked(const Matrices<V>& matrices, Half (&rows)[V::kTiles]) const {
    if (!problem_.ignores_queries) return;
    __syncwarp();  // or the compiler would turn the branch into selects
    keep(matrices.live_keys, rows);
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Task& task_;
  const std::int64_t batch_;
  const std::int64_t first_token_;  // of the piece
  Cursor chunk_;
  Tensor given_;
  Tensor results_;  // or d(out), for the dots
  Half next_[V::kTiles];
  Half later_[V::kTiles];
  Half out_grads_[V::kTiles];
  RowValues skip_ = {};
};

}  // namespace linattn::cuda::attention::gated
